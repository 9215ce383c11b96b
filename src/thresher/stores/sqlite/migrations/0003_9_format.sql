UPDATE thresher_meta SET version = 3;
