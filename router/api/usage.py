"""GET /usage: the ledger's rows, as JSON or as CSV."""

from warmfleet.router.api.http import Route

ROUTES: list[Route] = []
