import bisect
import math
from collections.abc import Sequence

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from rollouts.traces import traces
from webapp.pages.responses import paged, render_page, whole_number
from webapp.trajectories.models import Rollout
from webapp.trajectories.stored_calls import calls_of
from webapp.trajectories.tokens import MASKS, Token, tokens_of
from webapp.trajectories.vocabularies import speller_of

TOKENS_PER_PAGE, VERSION_COLOURS = 4000, 7
SHADES = {"over 90%": 0.9, "over 50%": 0.5, "over 20%": 0.2, "over 5%": 0.05, "over 1%": 0.01, "less": 0.0}
_SURPRISES = [-math.log(probability) for probability in SHADES.values() if probability]


def token_page(request: HttpRequest, pk: int) -> HttpResponse:
    rollout = get_object_or_404(Rollout.objects.select_related("run", "group").defer("messages"), pk=pk)
    calls, speller = calls_of(rollout), speller_of(rollout.run_id)
    chains = sorted(traces(calls)) or [[]]
    number = min(whole_number(request.GET.get("trace")) or 1, len(chains))
    tokens = list(tokens_of(calls, chains[number - 1], rollout.group.status, speller))
    versions = sorted({token.version for token in tokens if token.version is not None})
    colours = {version: place % VERSION_COLOURS for place, version in enumerate(versions)}
    page = paged(request, tokens, TOKENS_PER_PAGE)
    context = {
        "rollout": rollout,
        "run": rollout.run,
        "group": rollout.group,
        "trace": number,
        "traces": range(1, len(chains) + 1),
        "page": page,
        "spans": _spans(page, colours),
        "details": {"tokens": [token._asdict() for token in page], "masks": MASKS},
        "is_spelled": speller is not None,
        "shades": SHADES,
        "masks": MASKS,
        "versions": colours,
    }
    return render_page(request, "rollouts/tokens.html", context)


def _spans(tokens: Sequence[Token], colours: dict[int, int]) -> SafeString:
    """A template's loop over thousands of tokens would take ten times as long."""

    def span(token: Token) -> str:
        classes = token.mask
        if token.logprob is not None and token.version is not None:
            classes += f" shade-{bisect.bisect(_SURPRISES, -token.logprob)} hue-{colours[token.version]}"
        ends_line = " breaks" if token.text.startswith("\n") else ""
        return format_html('<span class="{}{}">{}</span>', classes, ends_line, token.text)

    return mark_safe("".join(map(span, tokens)))
