"""What second chance remembers of a service's past."""

import json
from ipaddress import ip_address

from hypothesis import given
from hypothesis import strategies as st

from bench import rollout
from bench.rollout import owners_of
from lbctl.config.service import Service
from lbctl.decide.membership import decide, with_history
from lbctl.placement import maglev
from lbctl.placement.history import MAX_EPOCHS, History
from lbctl.placement.owners import MAX_CANDIDATES, Lineage
from lbctl.placement.recipe import Recipe

BACKENDS = [ip_address(f"10.0.1.{n}" if n % 3 else f"2001:db8::{n}") for n in range(1, 13)]
SIZE = 61


def after(history, weights, now, drained=(), shared=None):
    rows = [
        {"address": str(a), "weight": w, "drain": a in drained}
        for a, w in zip(BACKENDS, weights, strict=False)
    ]
    keys = {"vip": "203.0.113.1", "port": 80, "second_chance_history": 1000, "backends": rows}
    service = Service.model_validate(keys)
    return with_history(
        service,
        decide(service, {}, {}, 0, now),
        history,
        now,
        lambda basis: (shared or {}).get(basis, ()),
    )


def play(*steps):
    decided = None
    for now, weights in enumerate(steps, 1):
        decided = after(decided and decided.history, weights, now)
    return decided


@given(
    st.lists(st.dictionaries(st.sampled_from(BACKENDS), st.integers(1, 4), min_size=1), min_size=1),
    st.sets(st.sampled_from(BACKENDS)),
)
def test_a_slots_owners_are_those_of_each_table_the_newest_first(tables, removed):
    listed, lineage = (
        [each for each in BACKENDS if each in tables[0] or each not in removed],
        Lineage(),
    )
    recipes = list(map(Recipe.of, tables))
    lineage.owners(recipes[1:] or recipes, BACKENDS, 5, SIZE)  # so that the next is a change
    owners = lineage.owners(recipes, listed, 5, SIZE)
    built = [maglev.build(weights, 5, SIZE) for weights in tables]
    for slot in range(SIZE):
        ever = dict.fromkeys(table.backends[table.slots[slot]] for table in built)
        assert owners_of(owners, slot) == [each for each in ever if each in listed][:MAX_CANDIDATES]


def test_a_service_that_has_not_changed_has_no_past():
    assert play([1, 1], [5, 5]).plan.past == ()


def test_flapping_adds_nothing():
    assert len(play(*[[1, 1], [1, 0]] * 50).history.past) == 2


def test_history_ends_by_itself():
    changed = play([1, 1], [1, 2])
    assert (len(changed.plan.past), changed.review_at) == (1, 1002)
    assert after(changed.history, [1, 2], 1002).plan.past == ()


def test_a_storm_of_changes_leaves_the_table_that_stood_longest():
    decided = after(None, [1, 1], 1)
    for step in range(MAX_EPOCHS + 20):
        decided = after(decided.history, [1, 2 + step], 100 + step)
    assert len(decided.plan.past) == MAX_EPOCHS
    assert decided.plan.past[-1].weights() == dict.fromkeys(BACKENDS[:2], 1)


def test_a_balancer_with_no_memory_knows_of_drains_and_what_others_tell_it():
    (recipe,) = after(None, [1, 1, 1], 1, drained=BACKENDS[:1]).plan.past
    assert list(recipe.weights()) == BACKENDS[:3]
    theirs = play([1, 1], [1, 2]).history
    assert after(None, [1, 2], 3, shared={theirs.basis: theirs.past}).history.past == theirs.past
    assert after(None, [1, 2], 3, shared={"another hash": theirs.past}).plan.past == ()


def test_it_is_stored_whole():
    history = play([1, 1, 1], [1, 2, 3], [0, 1, 1]).history
    assert History.from_json(json.loads(json.dumps(history.to_json()))) == history


def test_a_rolling_deployment_breaks_connections_only_without_it():
    result = rollout.simulate(balancers=5, backends=20, batch=4, connections=2000, seed=1)
    assert (result["broken_with"], result["broken_without"] > 20) == (0, True)
