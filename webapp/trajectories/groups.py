"""Groups, with what lists and pages tell of them."""

from django.db.models import Aggregate, Avg, Count, Exists, Max, Min, OuterRef, Prefetch, QuerySet, Subquery

from webapp.trajectories.models import GIVEN_BACK, Call, Group, Rollout

BRIEFLY = Rollout.objects.defer("messages", "scores", "info").order_by("index")
FIRST_CALLS = Call.objects.filter(parent=None).only("rollout", "trained", "messages").order_by("index")


def with_rewards(groups: QuerySet[Group]) -> QuerySet[Group]:
    """Subqueries, unlike a join, are computed only for the page that is shown."""

    def of_rollouts(aggregate: Aggregate) -> Subquery:
        own = Rollout.objects.filter(group=OuterRef("pk")).values("group")
        return Subquery(own.annotate(value=aggregate).values("value"))

    return groups.annotate(
        size=of_rollouts(Count("id")),
        reward_mean=of_rollouts(Avg("reward")),
        reward_min=of_rollouts(Min("reward")),
        reward_max=of_rollouts(Max("reward")),
    )


def with_siblings(groups: QuerySet[Group]) -> QuerySet[Group]:
    """A group's heading is read from the calls that begin its first rollout's traces."""
    opening = Rollout.objects.filter(index=0).only("group", "messages")
    return groups.prefetch_related(
        Prefetch("rollouts", BRIEFLY),
        Prefetch("rollouts", opening.prefetch_related(Prefetch("calls", FIRST_CALLS)), to_attr="opening"),
    )


def deleted_through(run_id: int) -> int | None:
    """The last step whose rollouts are gone, as `keep_rollouts` has the oldest go. Their groups stay."""
    consumed = Group.objects.filter(run=run_id).exclude(step=None).exclude(status__in=GIVEN_BACK)
    marked = consumed.annotate(is_kept=Exists(Rollout.objects.filter(group=OuterRef("pk")))).order_by("step")
    if marked.values_list("is_kept", flat=True).first() is not False:
        return None
    kept = marked.filter(is_kept=True).values_list("step", flat=True).first()
    gone = marked.filter(is_kept=False, **{} if kept is None else {"step__lte": kept})
    return gone.values_list("step", flat=True).last()
