"""Each schedule, with its next run and how its last one ended."""

from starlette.datastructures import QueryParams

from thresher.dashboard.views import Page, Views
from thresher.stores.admin.account import late


def listing(views: Views, query: QueryParams) -> Page:
    look = views.look()
    schedules = [(one, late(one, look.at.timestamp())) for one in look.schedules]
    return views.page("schedules", query, now=look.at, schedules=schedules)
