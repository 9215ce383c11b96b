"""Stands in for a rate-limited API: `uvicorn embedder:api --port 8001`."""

from collections import Counter
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException

api = FastAPI()
requests = Counter()
accepted = []


@api.post("/embed")
async def embed(texts: list[str], tenant: Annotated[str, Header()]):
    requests[tenant] += 1
    if requests[tenant] % 3 == 2:
        raise HTTPException(429, headers={"Retry-After": "1"})
    if sum(map(len, texts)) > 1_000:
        raise HTTPException(413)
    accepted.append({"tenant": tenant, "texts": texts})


@api.get("/accepted")
async def list_accepted():
    return accepted
