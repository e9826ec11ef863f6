"""Serves the playground. Its pages share one frame, which has the head, the form for a key and the dialog."""

import string
from pathlib import Path

import fastapi
from fastapi.responses import FileResponse, HTMLResponse
from starlette.exceptions import HTTPException

_FOLDER = Path(__file__).parent.parent / "playground"
_FILES = {path.name: path for path in _FOLDER.iterdir()}
_SCRIPTS = {"index.html": "main.js", "chat.html": "chat.js", "call.html": "call.js"}  # of the pages in the frame
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src blob:; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def add_routes(app: fastapi.FastAPI, pages: dict[str, str]) -> None:
    """Adds the playground's files and /docs, and serves each of `pages` at its path."""

    @app.get("/playground/{name}", include_in_schema=False)
    async def file(name: str) -> fastapi.Response:
        return _response(name)

    def add_page(path: str, name: str) -> None:
        @app.get(path, include_in_schema=False)
        async def page() -> fastapi.Response:
            return _response(name)

    for path, name in (pages | {"/docs": "docs.html"}).items():
        add_page(path, name)


def _response(name: str) -> fastapi.Response:
    if name not in _FILES:
        raise HTTPException(404)
    if name not in _SCRIPTS:
        return FileResponse(_FILES[name], headers=_HEADERS)
    frame, content = (_FILES[each].read_text("utf-8") for each in ("frame.html", name))
    return HTMLResponse(string.Template(frame).substitute(script=_SCRIPTS[name], content=content), headers=_HEADERS)
