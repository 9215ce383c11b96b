"""Sends flights to a service that is rate-limited, and has one airport down for a few seconds."""

import asyncio
import json
import logging
import threading
import time
import urllib.request
from collections import Counter, deque
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

from flights import Flight, read_flights

import thresher

FLIGHTS = 2_000
CALLS_A_SECOND = 25
CLOSED_AIRPORT, CLOSED_FOR = "DEN", 4


class Service(HTTPServer):
    """A stand-in for somebody else's API. It takes all of a request's flights, or none."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.reopens_at = time.monotonic() + CLOSED_FOR
        self.last_second = deque()
        self.answers = Counter()
        self.accepted = Counter()

    def answer(self, flights):
        now = time.monotonic()
        while self.last_second and self.last_second[0] <= now - 1:
            self.last_second.popleft()
        if len(self.last_second) >= CALLS_A_SECOND:
            return 429
        self.last_second.append(now)
        if now < self.reopens_at and CLOSED_AIRPORT in flights.values():
            return 503
        self.accepted.update(flights.keys())
        return 200


class Request(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.answer(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.server.answers[status] += 1
        self.send_response_only(status)
        self.end_headers()


async def run(service: Service) -> str:
    url = f"http://127.0.0.1:{service.server_port}"
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    # Again there is no error handling, and no rule.
    @thresher.batch(size=25)
    def announce(flights: list[Flight]) -> None:
        client.open(
            url, json.dumps({flight.id: flight.dest for flight in flights}).encode()
        ).close()

    started, most_suspects = time.monotonic(), 0
    with closing(thresher.App([announce], store="memory://")) as app:
        app.publish_many(read_flights()[:FLIGHTS])
        async with app.running():
            while (status := app.status()["announce"]).pending:
                most_suspects = max(most_suspects, status.suspects)
                await asyncio.sleep(0.1)
    return (
        f"{len(service.accepted):,} accepted in {time.monotonic() - started:.0f} s, "
        f"{service.accepted.total() - len(service.accepted)} twice, {status.dead} dead\n"
        f"{service.answers.total():,} calls: {service.answers[429]:,} over the limit, "
        f"{service.answers[503]:,} with a flight to {CLOSED_AIRPORT}\n"
        f"{most_suspects:,} suspects at the most"
    )


if __name__ == "__main__":
    logging.getLogger("thresher").setLevel(logging.CRITICAL)
    print(
        f"\nNow {FLIGHTS:,} go to a service that allows {CALLS_A_SECOND} calls a second, and "
        f"refuses flights to {CLOSED_AIRPORT} for {CLOSED_FOR} s.",
        flush=True,
    )
    with Service() as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        print(asyncio.run(run(service)))
        service.shutdown()
