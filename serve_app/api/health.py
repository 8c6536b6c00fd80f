"""The `/health` route."""

from starlette.requests import Request
from starlette.responses import JSONResponse

from actors.errors import RequestError
from serve_app.api.drain import DrainState
from serve_app.engine_client import ModelState
from serve_app.processing.model_lookup import ServedAdapter, find_model
from serve_app.processing.served_model import ServedModel


async def get_health(models: dict[str, ServedModel], drain_state: DrainState, request: Request) -> JSONResponse:
    """Succeed if any model is ready, so that one failed model does not remove the others from a load balancer."""
    selected_models = list(models.values())
    if "model" in request.query_params:
        selected_models = [_find_base_model(models, request.query_params["model"])]
    statuses = {model.name: model.get_status() for model in selected_models}
    num_ready = sum(status.state is ModelState.READY for status in statuses.values())
    if drain_state.is_draining:
        server_status = "draining"
    elif num_ready == len(statuses):
        server_status = "ok"
    else:
        server_status = "degraded" if num_ready else "unavailable"
    body = {
        "status": server_status,
        "models": {name: status.message for name, status in statuses.items()},
        "states": {name: status.state for name, status in statuses.items()},
    }
    return JSONResponse(body, 200 if server_status in ("ok", "degraded") else 503)


def _find_base_model(models: dict[str, ServedModel], name: str) -> ServedModel:
    try:
        model = find_model(models, name)
    except RequestError:  # its message lists the adapters, and this route needs no key
        raise RequestError(f"The model {name[:200]!r} does not exist.", 404, "model", "model_not_found") from None
    return model.base if isinstance(model, ServedAdapter) else model
