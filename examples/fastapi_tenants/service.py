"""Takes documents one at a time, and has them embedded in batches: `uvicorn service:api`."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
from fastapi import FastAPI, Header
from pydantic import BaseModel, Field

import thresher

EMBEDDER = os.environ.get("EMBEDDER", "http://127.0.0.1:8001")


class Document(BaseModel):
    text: str = Field(max_length=1_000)


@thresher.batch(max_wait=1, weigh=lambda d: len(d.text), max_weight=1_000, concurrency=4)
async def embed(documents: list[Document], batch: thresher.BatchContext) -> None:
    """A call holds one tenant's documents, and no more text than the embedder accepts."""
    response = await batch.state.post(
        "/embed",
        json=[document.text for document in documents],
        headers={"Tenant": batch.tenant},
    )
    if response.status_code == 429:  # only this tenant waits, and no attempt is used
        raise thresher.RetryLater(float(response.headers["Retry-After"]))
    response.raise_for_status()


app = thresher.App(
    [embed],
    store="sqlite:///documents.db",
    lifespan=lambda app: httpx.AsyncClient(base_url=EMBEDDER),  # becomes batch.state
)


@asynccontextmanager
async def lifespan(api: FastAPI):
    async with app.running():
        yield
    app.close()


api = FastAPI(lifespan=lifespan)


@api.post("/documents", status_code=202)
async def add(document: Document, tenant: Annotated[str, Header(pattern="^[a-z0-9-]{1,50}$")]):
    return {"id": await app.publish_async(document, tenant=tenant)}
