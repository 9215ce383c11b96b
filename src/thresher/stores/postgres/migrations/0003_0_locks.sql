-- All at once, in a worker's order. One by one, they could deadlock with a worker of format 2.
LOCK thresher_workers, thresher_leases, thresher_batches, thresher_ids, thresher_messages;
