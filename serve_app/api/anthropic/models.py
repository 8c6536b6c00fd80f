"""Anthropic's format of /v1/models, for requests with the `anthropic-version` header."""

from datetime import UTC, datetime

from serve_app.api.serializer import JsonObject


def format_anthropic_model(model_card: JsonObject) -> JsonObject:
    """Add Anthropic's fields to OpenAI's `model_card`."""
    return model_card | {
        "type": "model",
        "display_name": model_card["id"],
        "created_at": datetime.fromtimestamp(model_card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model_card.get("max_model_len"),
        "max_tokens": model_card.get("max_model_len"),
    }


def format_anthropic_model_list(model_cards: list[JsonObject]) -> JsonObject:
    return {
        "object": "list",
        "data": list(map(format_anthropic_model, model_cards)),
        "has_more": False,
        "first_id": model_cards[0]["id"],
        "last_id": model_cards[-1]["id"],
    }
