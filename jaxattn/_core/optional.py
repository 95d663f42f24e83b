"""Names the extra to install when a feature's library is missing."""

import importlib.util


def require_installed(*modules: str, cause: str, extra: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            message = f'{cause}: pip install ".[{extra}]" in the jaxattn clone'
            raise ModuleNotFoundError(message, name=module)
