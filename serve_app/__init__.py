"""The client-facing half of the server. `serve_app:build_app` is the `import_path` in a Serve config."""

from typing import Any


def build_app(args: dict[str, Any]) -> Any:
    # Imported lazily, so that importing a subpackage such as `serve_app.cli` does not load Ray.
    from serve_app import app

    return app.build_app(args)
