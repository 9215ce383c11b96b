import sys
from pathlib import Path

import httpx

from tests.support.processes import eventually, free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "fastapi_tenants"


def test_documents_arrive_once_in_batches_by_tenant_and_weight(project):
    def serve(name):
        port = str(free_port())
        command = ["-m", "uvicorn", f"{name}:api", "--app-dir", EXAMPLE, "--port", port]
        return project.start(sys.executable, *command, log=name), f"http://127.0.0.1:{port}"

    def log(name):
        return "\n".join(project.lines(name))

    _, embedder = serve("embedder")
    project.env["EMBEDDER"] = embedder
    process, service = serve("service")
    eventually(lambda: all("Uvicorn running" in log(name) for name in ("embedder", "service")))

    posted = [(tenant, f"{tenant} {n}".ljust(150)) for n in range(12) for tenant in ("a", "b")]
    with httpx.Client(timeout=60) as client:
        for tenant, text in posted:
            response = client.post(
                f"{service}/documents", json={"text": text}, headers={"Tenant": tenant}
            )
            assert response.status_code == 202

        def arrived():
            calls = client.get(f"{embedder}/accepted").json()
            return sum(len(call["texts"]) for call in calls) >= len(posted) and calls

        calls = eventually(arrived)
    assert sorted((c["tenant"], text) for c in calls for text in c["texts"]) == sorted(posted)
    assert 1 < max(len(call["texts"]) for call in calls) <= 6
    assert '" 429' in log("embedder")
    assert '" 413' not in log("embedder")
    process.terminate()
    process.wait(60)
    assert "Application shutdown complete" in log("service")
