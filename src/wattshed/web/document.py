"""The page as one document, so that nothing has to be served without the token."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

import msgspec

# Each may use what those before it define.
_SCRIPTS = ("dom", "units", "devices", "jobs", "plan", "energy", "log", "main")


class Document:
    def __init__(self) -> None:
        folder = files("wattshed.web") / "page"
        style = (folder / "style.css").read_text("utf-8")
        script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
        self.version = sha256((style + script).encode()).hexdigest()[:16]
        # Trusted types make the browser itself refuse any string that would become markup.
        self.policy = (
            f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
        )
        html = (folder / "index.html").read_text("utf-8")
        html = html.replace("{style}", style).replace("{script}", script)
        self._before, _, self._after = html.encode().partition(b"{first}")

    def holding(self, first: object) -> bytes:
        """The page with its first data inside, so that it never opens blank."""
        return self._before + msgspec.json.encode(first).replace(b"<", rb"\u003c") + self._after


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
