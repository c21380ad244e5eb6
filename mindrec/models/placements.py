"""Checking a placement against a model, and giving a request its options and rules.

One check serves both: what it finds refuses a change, and is left out of the lists of a placement
that was stored when the model or its attributes were different.
"""

import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mindrec.data.placements import CHALLENGER, MAIN, Placement, in_use
from mindrec.engine import Engine
from mindrec.errors import (
    ConfigError,
    FieldFault,
    PlacementError,
    UnknownPlacementError,
    quote_values,
    warn,
)
from mindrec.models.answers import COLUMNS
from mindrec.models.lookup import IdLookup
from mindrec.models.placement_settings import REPLACEABLE, Faults, Fields, rules_of, well_formed
from mindrec.models.request import PlacementUse, Request
from mindrec.ranking.plans import PIN, REQUIRE, PlacementRule, PlacementTest, Plan
from mindrec.ranking.rules import Among
from mindrec.ranking.whens import NOW, SHOWN, VECTORS

# The name of settings that are tried without being stored.
DRAFT = "draft"
_TAKEN_NAMES = {*COLUMNS, "visitor_id", "explored", "pinned", "placement"}


def find_placement(engine: Engine, name: object) -> Placement:
    """Return the placement of this name, or raise an error that lists the known ones."""
    placement = engine.placements.get(name) if isinstance(name, str) else None
    if placement is None or placement.settings is None:
        raise UnknownPlacementError(name, [each.name for each in in_use(engine.placements)])
    return placement


def checked_settings(engine: Engine, settings: object) -> Fields:
    """Return settings as they are stored, or raise `PlacementError` with all of their faults."""
    draft = Placement(DRAFT, well_formed(settings))
    if faults := faults_of(engine, draft):
        raise PlacementError(faults)
    assert draft.settings is not None
    return draft.settings


def placed(request: Request, engine: Engine) -> Request:
    """Return a request with the plan of the placement that it names, and with that one's options.

    Only a server splits users for a placement's test, so this takes the main settings.
    """
    use = request.placement
    if not isinstance(use, PlacementUse):
        return request
    if isinstance(use.placement, Mapping):
        placement = Placement(DRAFT, checked_settings(engine, use.placement))
    else:
        placement = find_placement(engine, use.placement)
    plan = plan_of(engine, placement)
    for fault in plan.faults:
        warn(f"the placement {plan.name!r} is applied without {fault}")
    options = {name: value for name, value in plan.options.items() if name in use.left_out}
    return replace(request, placement=plan, **options)


def ab_test_of(placement: Placement) -> PlacementTest | None:
    """Return a placement's A/B test. Other settings for its challenger make it another test."""
    challenger = (placement.settings or {}).get(CHALLENGER)
    if challenger is None:
        return None
    share, seed = challenger["share"], challenger["seed"]
    checksum = zlib.crc32(json.dumps(challenger["settings"], sort_keys=True).encode())
    name = f"placement {placement.name}, settings {checksum:08x}, share {share:.10g}, seed {seed}"
    return PlacementTest(name, share, seed)


def plans_of(engine: Engine, placement: Placement) -> list[Plan]:
    """Return the plan of each arm of a placement."""
    main = plan_of(engine, placement)
    return [main] if main.test is None else [main, plan_of(engine, placement, CHALLENGER)]


def faults_of(engine: Engine, placement: Placement) -> list[FieldFault]:
    """Return the parts of a placement that this model can't apply, in either arm."""
    return list(dict.fromkeys(each for plan in plans_of(engine, placement) for each in plan.faults))


def plan_of(engine: Engine, placement: Placement, arm: str = MAIN) -> Plan:
    """Return one arm of a placement, as this model can apply it."""
    log = engine.interactions
    key = "plan", placement, arm, log.kinds, log.clock
    return engine.widest_view().rules.cached(key, lambda: _new_plan(engine, placement, arm))


def _new_plan(engine: Engine, placement: Placement, arm: str) -> Plan:
    settings = dict(placement.settings or {})
    challenger = settings.pop(CHALLENGER, None)
    changed = challenger["settings"] if arm == CHALLENGER and challenger else {}
    faults = Faults()
    options = {}
    max_per = []
    rules = []
    for name, value in (settings | changed).items():
        field = f"{CHALLENGER}.settings.{name}" if name in changed else name
        if value is None:
            continue
        if name == "attributes":
            options[name] = [each for each in value if _suits(engine, field, faults, name, each)]
        elif name == "max_per":
            caps = value.items()
            max_per = [cap for cap in caps if _suits(engine, field, faults, name, dict([cap]))]
        elif name not in REPLACEABLE:
            current = (each for each in rules_of(name, value, field) if each.end > time.time())
            rules += [rule for rule in current if _can_apply(engine, rule, faults)]
        elif _suits(engine, field, faults, name, value):
            options[name] = value
    if options.get("when") == SHOWN.name and all(rule.action != REQUIRE for rule in rules):
        message = '"shown" needs candidates here. A request that brings its own gets it by default'
        faults.append(FieldFault("when", message))
        del options["when"]
    test = ab_test_of(placement)
    parts = options, tuple(max_per), tuple(rules), tuple(faults)
    return Plan(placement.name, placement.revision, arm, test, *parts)


def _suits(engine: Engine, field: str, faults: Faults, option: str, value: Any) -> bool:
    """Try one option on its own, with and without the new items, and note any fault."""
    count = len(faults)
    given: dict[str, Any] = {option: value}
    request = Request(**given, warns_of_rules=False)
    with faults.of(field):
        for when in [request.when] if option == "when" else [NOW.name, VECTORS.name]:
            replace(request, when=when).options(engine, IdLookup("ignore"))
        for name in _TAKEN_NAMES.intersection(request.shown(engine)):
            raise ConfigError(f"{name!r} is a column of the answer: store it under another name")
    return len(faults) == count


def _can_apply(engine: Engine, rule: PlacementRule, faults: Faults) -> bool:
    count = len(faults)
    is_listed_rule = rule.field.split(".")[-2:-1] == ["rules"]
    field = f"{rule.field}.{rule.action}" if is_listed_rule else rule.field
    if isinstance(rule.items, str):
        _suits(engine, field, faults, "where", rule.items)
    elif rule.action == PIN and rule.item_code(engine.widest_view().rules) < 0:
        faults.append(FieldFault(field, f"the model has no item {quote_values(rule.items.ids)}"))
    if isinstance(rule.only_if, str):
        _suits(engine, f"{rule.field}.if", faults, "where", rule.only_if)
    return len(faults) == count


def notes_on(engine: Engine, placement: Placement) -> list[FieldFault]:
    """Return what may be a slip in a placement, though it can be applied.

    Those are values and ids that no item has, pins that no list holds just now, and conditions
    that leave no item.
    """
    view = engine.widest_view()
    notes: list[FieldFault] = []
    for plan in plans_of(engine, placement):
        for rule in plan.rules:
            notes += [FieldFault(rule.field, note) for note in _notes_on_rule(view, rule)]
        guest = Request(history=[], when=VECTORS.name, placement=plan)
        eligible = guest.encode(view).options.eligible
        if eligible is None:
            continue
        if not eligible.count:
            notes.append(FieldFault("where", "no item is left, so the lists are empty"))
        for rule in plan.rules:
            if rule.action == PIN and not eligible.mask[rule.item_code(view.rules)]:
                reason = "withdrawn, unpublished, hidden or against a condition"
                notes.append(FieldFault(rule.field, f"the item is not listed while it is {reason}"))
    return list(dict.fromkeys(notes))


def _notes_on_rule(view: Engine, rule: PlacementRule) -> list[str]:
    notes: list[str] = []
    for selection in (rule.items, rule.only_if):
        if isinstance(selection, str):
            notes += map(str, view.rules.unmatched((selection,)))
        elif isinstance(selection, Among):
            ids = sorted(selection.ids)
            codes = view.interactions.item_codes(ids)
            if unknown := [each for each, code in zip(ids, codes, strict=True) if code < 0]:
                notes.append(f"the model has no item {quote_values(unknown)}")
    if rule.action == PIN and rule.item_code(view.rules) >= len(view.table):
        notes.append('the item is new, so lists for "later" lack it until the next update')
    return notes
