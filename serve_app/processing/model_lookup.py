"""Finds the model or LoRA adapter that a request names."""

from dataclasses import dataclass

from actors.errors import RequestError
from serve_app.processing.served_model import LoadedModel, ServedModel


@dataclass(frozen=True, slots=True)
class ServedAdapter:
    base: ServedModel
    name: str
    source: str | None = None  # set only by a trusted caller: any directory or Hugging Face model id

    async def wait_until_ready(self) -> LoadedModel:
        adapter = await self.base.adapters.resolve_adapter(self.name, self.source)
        return (await self.base.wait_until_ready()).with_adapter(adapter)


def list_served_models(models: dict[str, ServedModel]) -> dict[str, ServedModel | ServedAdapter]:
    """Return the models under each of their names, and then their `lora_modules`."""
    adapters = [ServedAdapter(model, name) for model in models.values() for name in model.adapters.module_sources]
    models_by_name = {name: model for model in models.values() for name in (model.name, *model.aliases)}
    return {**models_by_name, **{adapter.name: adapter for adapter in adapters}}


def find_model(models: dict[str, ServedModel], name: str) -> ServedModel | ServedAdapter:
    """An empty `name` selects the only model, if there is just one."""
    if name in models:
        return models[name]
    if not name and len(models) == 1:
        return next(iter(models.values()))
    for model in models.values():
        if name in model.aliases:
            return model
        if name in model.adapters.module_sources:
            return ServedAdapter(model, name)
    # The longest name first, because `a:b` may be a model next to `a`.
    for model_name in sorted(models, key=len, reverse=True):
        if models[model_name].adapters.is_dynamic_name(name):
            return ServedAdapter(models[model_name], name)
    available = f"This server has: {', '.join(list_served_models(models))}."
    if not name:
        raise RequestError(f"`model` is missing. {available}", 400, "model", "model_not_found")
    raise RequestError(f"The model {name[:200]!r} does not exist. {available}", 404, "model", "model_not_found")
