"""The page's two routes: the views, and the usage as CSV."""

from aiohttp import web

from lease_reaper.model.errors import UsageError
from lease_reaper.page.render import compile_templates, render_view, usage_csv
from lease_reaper.page.server import Route
from lease_reaper.page.snapshot import History, Source
from lease_reaper.page.view import View
from lease_reaper.runtime import clock


def routes_for(source: Source) -> dict[str, Route]:
    async def page(request: web.BaseRequest) -> web.Response:
        view = View.parse(request.query)
        history = await source.history() if view.view == "usage" else History()
        text = render_view(await source.snapshot(), history, view, clock.wall_time())
        return web.Response(text=text, content_type="text/html")

    async def csv(request: web.BaseRequest) -> web.Response:
        history = await source.history()
        if problem := history.problem:
            # A file cannot carry the page's warning, and would pass for current and whole.
            return web.Response(status=503, text=f"{problem.title}. {problem.detail}")
        try:
            text = usage_csv(history, View.parse(request.query), clock.wall_time())
        except UsageError as error:
            return web.Response(status=400, text=str(error))
        headers = {"Content-Disposition": 'attachment; filename="gpu-usage.csv"'}
        return web.Response(text=text, content_type="text/csv", headers=headers)

    compile_templates()
    return {"": page, "usage.csv": csv}
