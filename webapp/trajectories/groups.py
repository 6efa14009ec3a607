"""Groups, with what lists and pages tell of them."""

from django.db.models import Aggregate, Avg, Count, Max, Min, OuterRef, Prefetch, QuerySet, Subquery

from webapp.trajectories.models import Call, Group, Rollout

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
