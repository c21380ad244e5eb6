"""The options of every question, declared once, and their translation into integer codes.

To add an option, give it a field in `Request`, add it to the signatures of the methods that take
it, and obey it. Its check, docstring, flag and server field follow from the declaration.
"""

import inspect
import math
import textwrap
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial, wraps
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from mindrec.data.events import as_pairs, is_frame
from mindrec.data.ids import as_id_list, canonical_text
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.visits import visit_pause
from mindrec.engine import Engine
from mindrec.errors import ConfigError, suggestion, warn
from mindrec.io.filters import Unmatched
from mindrec.kinds import Choice, Number, Switch
from mindrec.limits import MAX_HISTORY, MAX_K
from mindrec.models import lookup as look_up
from mindrec.models.lookup import ON_UNKNOWN, IdLookup
from mindrec.models.options import (
    Conditions,
    Data,
    ItemIds,
    Name,
    Names,
    NumberMap,
    Option,
    PlacementName,
    SeenPeriods,
    as_texts,
    option,
)
from mindrec.ranking.listing import Ranker
from mindrec.ranking.pins import equal_rows, settled
from mindrec.ranking.plans import BOOST, HIDE, PIN, REQUIRE, PlacementRule, Plan, Selection
from mindrec.ranking.recent import visit_lengths
from mindrec.ranking.rules import Boost, Exploration, Options, Pin, Rule, Unmet, rule_at
from mindrec.ranking.whens import LATER, LIVE, NOW, SHOWN, VECTORS, WHENS
from mindrec.retrieval.index import Eligible, Lists

# A later page costs as much as all the pages before it, so their number is limited.
MAX_EARLIER_PAGES = 100
MAX_OFFSET = 10_000
# Up to so many candidates or exclusions are kept for each user, and not as a mask of the catalogue.
# Requests that differ only in those can then be answered together.
MAX_OWN_ITEMS = 200
BOOST_FACTOR = Number(1e-9, 1e9)
# In `exclude_seen`, this stands for the kinds of event that are not named.
OTHER_KINDS = "*"

Ids = Iterable[Any]
Texts = str | Iterable[str]
Seen = bool | str | Mapping[str, bool | str]
Method = TypeVar("Method", bound=Callable[..., Any])


class EncodedRequest(NamedTuple):
    """A checked request in integer codes.

    `attributes` are the columns to show, spelled as they were asked for. `unknown` holds the raw
    ids that the model does not know. Where a placement's rules differ from row to row of the query,
    `options_by_row` has each row's own.
    """

    query: Query
    options: Options
    attributes: tuple[str, ...] = ()
    unknown: tuple[Any, ...] = ()
    options_by_row: tuple[Options, ...] = ()

    def take(self, rows: np.ndarray) -> "EncodedRequest":
        """Return the request for some rows of the query, whose options must be the same."""
        options = self.options_by_row[rows[0]] if self.options_by_row else self.options
        return self._replace(query=self.query.take(rows), options=options, options_by_row=())

    def parts(self) -> Iterator[tuple[np.ndarray, "EncodedRequest"]]:
        """Yield each group of rows that have the same options, and its request."""
        if not self.options_by_row:
            yield np.arange(len(self.query)), self
        rows_of: dict[Options, list[int]] = {}
        for row, options in enumerate(self.options_by_row):
            rows_of.setdefault(options, []).append(row)
        for rows in map(np.array, rows_of.values()):
            yield rows, self.take(rows)

    def lists(self, make: Callable[[Query, Options], Lists]) -> Lists:
        """Return the lists that `make` gives each row under its own options."""
        if not self.options_by_row:
            return make(self.query, self.options)
        lists = Lists.empty(len(self.query), max(each.k for each in self.options_by_row))
        for rows, part in self.parts():
            lists.put(rows, make(part.query, part.options))
        return lists


class PlacementUse(NamedTuple):
    """A placement's name or unsaved settings, and the options that the caller left to it."""

    placement: str | Mapping[str, Any]
    left_out: Collection[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """The options of one question, as Python, a command or the server states them, unchecked."""

    users: Ids | None = option(Data(), None, "Ids of users whose histories the model holds.")
    visitors: Ids | None = option(
        Data(),
        None,
        "Ids of cookies or devices. Beside `users`, the two are taken in pairs, each of which has "
        "the user's history and the visitor's anonymous events. The result gains `visitor_id`.",
    )
    history: Ids | pd.DataFrame | None = option(
        Data(),
        None,
        "In place of `users`: one user's item ids, oldest first, or an events frame of any users.",
    )
    context: Ids | pd.DataFrame | None = option(
        ItemIds(), None, "Clicks that follow the history and are not stored, such as a cart."
    )
    # `question` makes a `PlacementUse` of what a caller gives, and `placed` makes a `Plan` of that.
    placement: Any = option(
        PlacementName(),
        None,
        "The name of a placement, whose rules then apply, and whose options stand in for those "
        "that are not given. The result marks what it pinned.",
    )
    k: int = option(Number(1, MAX_K, served_high=1000), 10, "The length of each list.")
    offset: int = option(
        Number(0, MAX_OFFSET, served_high=1000),
        0,
        "Skip this many items, for a later page. Pages of one length have no repeats or gaps while "
        "the model and the other options stay the same.",
    )
    clicks: int | None = option(
        Number(1, MAX_HISTORY, served_high=50), None, "At most this many past clicks are named."
    )
    reasons: bool = option(
        Switch(), False, 'Add a reason in words, such as "bought 4 times; popular this week".'
    )
    when: str | None = option(
        Choice(WHENS),
        None,
        "; ".join(f'"{name}" {when.help}' for name, when in WHENS.items())
        + '. The default is "shown" if all `candidates` will be listed; "now" for a history, with '
        "a context, for one visitor in the middle of a visit, or where the model has no other; "
        '"live" for other visitors; and "later" for stored users.',
    )
    exclude_seen: Seen = option(
        SeenPeriods(),
        True,
        "Leave out what is in the user's history. With a duration such as 14d, leave out only what "
        'they saw in that time. By kind of event, {"purchase": true, "view": "1d"} leaves out what '
        'they ever bought, and what they viewed in the last day; "*" stands for the other kinds.',
    )
    max_shown: int | None = option(
        Number(1, 1_000_000),
        None,
        "Leave out what a user has been shown this often in the last 14 days without clicking it. "
        "It counts the impressions that the model has been given.",
    )
    candidates: Ids | pd.DataFrame | None = option(
        ItemIds(), None, "Choose only among these items."
    )
    exclude: Ids | pd.DataFrame | None = option(ItemIds(), None, "Never list these items.")
    where: Texts | None = option(
        Conditions(),
        None,
        'Conditions that a listed item must all meet, such as "stock>0" or "published>now-2d".',
    )
    boost: Mapping[str, float] | None = option(
        NumberMap("condition", "factor", BOOST_FACTOR, example=("brand=acme", 1.5)),
        None,
        "Multiply the odds of the items that meet a condition by a factor.",
    )
    value: str | None = option(
        Name(),
        None,
        'Rank by expected value: multiply each item\'s odds by this attribute, such as "price". '
        "Items without a value above 0 come last.",
    )
    max_per: Mapping[str, int] | None = option(
        NumberMap("attribute", "count", Number(1, MAX_K), example=("brand", 2)),
        None,
        "The most items in one list that may share a value of an attribute.",
    )
    diversity: float = option(
        Number(0.0, 1), 0.0, "From 0, which ranks by score alone, to 1, where groups take turns."
    )
    diversify_by: str = option(
        Name(), "interest", 'The groups for diversity: "interest", or the name of an attribute.'
    )
    explore: float = option(
        Number(0.0, 1),
        0.0,
        "The share of places, never the first, for items that have had little exposure. The result "
        "marks them as explored.",
    )
    seed: int = option(
        Number(0, 2**32 - 1),
        0,
        "Chooses the explored items. One seed gives a user the same ones until something changes.",
    )
    attributes: Texts | None = option(
        Names(), None, 'Attributes of the items to add to the result, such as "title".'
    )
    user_features: pd.DataFrame | None = option(
        Data(), None, "Profiles that replace the stored ones, for this question only."
    )
    on_unknown: str = option(
        Choice(ON_UNKNOWN),
        "warn",
        'What to do about ids that the model does not know: "warn", "raise" or "ignore".',
    )

    # The time that "now" and durations count from. None stands for the model's newest event.
    now: float | None = None
    # The server names a rule's unmatched values in its response, and not in its log.
    warns_of_rules: bool = True

    def encode(self, ranker: Ranker, log: Interactions | None = None) -> EncodedRequest:
        """Check the request, and translate it into the codes of this ranker's view for it.

        `log` is that view's log with some more events, in which to look the people up.
        """
        if self.when is None:
            encoded = self.with_default_when(ranker).encode(ranker, log)
            return following_the_visit(encoded, ranker, self.now)
        ranker = ranker.view(self.when)
        lookup = IdLookup(self.on_unknown)
        request, candidates, exclude = self._without_short_lists(ranker, lookup)
        # A placement's options have to wait for the query, on which its rules may depend.
        options = request.options(ranker, lookup) if self.placement is None else None
        query, subjects = request._query(ranker, log or ranker.interactions, lookup)  # noqa: SLF001
        by_row = (options,) if options else request.options_by_row(ranker, lookup, subjects)
        to_each_row = np.zeros(len(query), np.int64)
        if exclude is not None:
            query = query.excluding(exclude.take(to_each_row))
        if candidates is not None:
            query = replace(query, candidates=candidates.take(to_each_row))
            by_row = tuple(replace(each, k=min(each.k, candidates.event_count)) for each in by_row)
        shown = self.shown(ranker)
        differing = by_row if len(by_row) > 1 else ()
        return EncodedRequest(query, by_row[0], shown, tuple(lookup.unknown), differing)

    def options_by_row(
        self, ranker: Ranker, lookup: IdLookup, subjects: Sequences
    ) -> tuple[Options, ...]:
        """Return the options of each list, or only one if they are all the same.

        `subjects` has the items that each list is about, which decide a placement's `if` rules.
        """
        plan = self.placement
        if plan is None:
            return (self.options(ranker, lookup),)
        subjects = subjects or Sequences.empty(1)  # a request for nobody has options too
        assert isinstance(plan, Plan), "`placed` comes first"
        read = partial(self._rule, ranker=ranker)
        applies = plan.applying(time.time(), subjects, ranker.rules, read)
        by_row = np.empty(len(subjects), object)
        for rows, own in equal_rows(applies):
            options = self.options(ranker, lookup, tuple(compress(plan.rules, own)))
            if len(rows) == len(subjects):
                return (options,)
            by_row[rows] = options
        return tuple(by_row)

    def conditions_of_one(self, ranker: Ranker) -> list[tuple[PlacementRule, Rule]]:
        """Return the conditions that one person's items must meet, each with the rule behind it.

        `ranker` is the view for this request, whose own `where` is given as rules too.
        """
        rules: tuple[PlacementRule, ...] = ()
        if (plan := self.placement) is not None:
            _, subjects = self._query(ranker, ranker.interactions, IdLookup("ignore"))
            read = partial(self._rule, ranker=ranker)
            (applies,) = plan.applying(time.time(), subjects, ranker.rules, read)
            rules = tuple(compress(plan.rules, applies))
        return list(self._conditions_by_rule(ranker, rules))

    def reusable(self) -> "Request":
        """Return the request with lists in place of iterators, which one reading would use up."""
        given = vars(self).items()
        lists: dict[str, Any] = {name: list(v) for name, v in given if isinstance(v, Iterator)}
        return replace(self, **lists)

    def for_network(self, engine: Engine) -> Query:
        """Check the request, and return its users with the events that the network can read."""
        return replace(self, when=VECTORS.name).encode(engine).query

    def with_default_when(self, ranker: Ranker) -> "Request":
        """Return the request with a `when`, which is the default unless it had one."""
        if self.when is not None:
            return self
        candidates = self.candidates
        lists_all = False
        if candidates is not None and isinstance(ranker, Engine) and ranker.answers(SHOWN.name):
            self._check()
            if is_frame(candidates):
                by_user = as_pairs(candidates, "candidates").groupby("user_id")["item_id"]
                lists_all = bool((by_user.nunique() <= self.k).all())
            else:
                candidates = as_id_list(candidates, "candidates")
                lists_all = len(set(map(canonical_text, candidates))) <= self.k
        when = default_when(
            ranker,
            lists_all_candidates=lists_all,
            is_on_site=self.visitors is not None,
            is_stored_history=self.users is not None and self.context is None,
        )
        return replace(self, when=when, candidates=candidates)

    def options(
        self, ranker: Ranker, lookup: IdLookup, rules: tuple[PlacementRule, ...] = ()
    ) -> Options:
        """Check a request that has a `when`, and translate what is the same for all its users.

        `rules` are those of its placement that apply.
        """
        self._check()
        ranker = ranker.view(self.when)
        if self.diversity or self.diversify_by != "interest":
            ranker.require_grouping(self.diversify_by)
        embargo = ranker.rules.embargo(ranker.interactions.clock, self._now(ranker))
        eligible = self._eligible(ranker, lookup, self._conditions(ranker, rules) + embargo)
        if self.warns_of_rules:
            for unmatched in unmatched_values(ranker, self.where, self.boost):
                warn(str(unmatched))
        listable = ranker.interactions.catalogue_size if eligible is None else eligible.count
        seen_since = self._seen_since(ranker)
        max_per = tuple(self.max_per.items()) if self.max_per else ()
        pins = None
        if self.placement is not None:
            max_per += self.placement.max_per
            pins = settled([_pin(rule, ranker) for rule in rules if rule.action == PIN], eligible)
        for name, _ in max_per:
            ranker.rules.attributes.name(name)
        return Options(
            k=min(int(self.k), listable),
            exclude_seen=seen_since is None and bool(self.exclude_seen),
            seen_since=seen_since,
            when=self._when(ranker),
            eligible=eligible,
            boost=self._boost(ranker, rules),
            diversity=self.diversity,
            diversify_by=self.diversify_by,
            max_per=max_per,
            max_shown=self.max_shown,
            offset=int(self.offset),
            exploration=self._exploration(ranker),
            for_accounts=self.users is not None,
            embargo=embargo,
            pins=pins,
        )

    def shown(self, ranker: Ranker) -> tuple[str, ...]:
        """Return the attributes to add to the result, after checking that the items have them."""
        names = as_texts(self.attributes, "attributes")
        for name in names:
            ranker.rules.attributes.name(name)
        return names

    def _check(self) -> None:
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            if value is not declared.default:
                declared.kind.check(name, value)
        if self.offset > MAX_EARLIER_PAGES * self.k:
            raise ConfigError(
                f"offset may skip {MAX_EARLIER_PAGES} pages of length k, which is "
                f"{MAX_EARLIER_PAGES * self.k:,} items here: ask for longer pages"
            )

    def _now(self, ranker: Ranker) -> float:
        return ranker.interactions.newest if self.now is None else self.now

    def _rule(self, condition: Selection, ranker: Ranker) -> Rule:
        return rule_at(condition, ranker.interactions.clock, self._now(ranker))

    def _seen_since(self, ranker: Ranker) -> tuple[float, ...] | None:
        """Return `Options.seen_since`."""
        log = ranker.interactions

        def start(period: bool | str) -> float:
            if isinstance(period, str):
                return self._now(ranker) - log.duration(period, "exclude_seen")
            return -math.inf if period else math.inf

        if isinstance(self.exclude_seen, str):
            return (start(self.exclude_seen),)
        if not isinstance(self.exclude_seen, Mapping):
            return None
        starts = {kind.strip().lower(): start(each) for kind, each in self.exclude_seen.items()}
        for kind in starts.keys() - {*log.kinds, OTHER_KINDS}:
            advice = (
                suggestion(kind, log.kinds) if log.kinds else "the model's events have no kinds"
            )
            raise ConfigError(f"exclude_seen names the unknown kind {kind!r:.60}: {advice}")
        others = starts.get(OTHER_KINDS, math.inf)
        # The clicks of a `history` or a `context` have no kind, and a cart should not offer itself.
        without_kind = starts.get(OTHER_KINDS, -math.inf)
        return without_kind, *(starts.get(kind, others) for kind in log.kinds), others

    def _conditions(self, ranker: Ranker, rules: tuple[PlacementRule, ...]) -> tuple[Rule, ...]:
        """Return the conditions that every listed item must meet."""
        return tuple(condition for _, condition in self._conditions_by_rule(ranker, rules))

    def _conditions_by_rule(
        self, ranker: Ranker, rules: tuple[PlacementRule, ...]
    ) -> Iterator[tuple[PlacementRule, Rule]]:
        own = (PlacementRule("where", REQUIRE, text) for text in as_texts(self.where, "where"))
        for rule in (*own, *rules):
            if rule.action in (REQUIRE, HIDE):
                condition = self._rule(rule.items, ranker)
                yield rule, Unmet(condition) if rule.action == HIDE else condition

    def _boost(self, ranker: Ranker, rules: tuple[PlacementRule, ...]) -> Boost | None:
        given: list[tuple[Selection, float]] = list((self.boost or {}).items())
        given += [(rule.items, rule.number) for rule in rules if rule.action == BOOST]
        if not given and self.value is None:
            return None
        factors = tuple((self._rule(items, ranker), factor) for items, factor in given)
        return ranker.rules.boost(factors, self.value)

    def _exploration(self, ranker: Ranker) -> Exploration | None:
        if not self.explore:
            return None
        assert isinstance(ranker, Engine), "only a Recommender's questions take explore"
        return Exploration(self.explore, int(self.seed), ranker.exposure)

    def _when(self, ranker: Ranker) -> str:
        assert self.when is not None
        if ranker.answers(self.when):
            return self.when
        if not ranker.answers(LATER.name):
            raise ConfigError(
                f'when="{self.when}" needs a model that was fitted on events with times: '
                'fit again, or ask "now"'
            )
        raise ConfigError(WHENS[self.when].if_unfitted.format(name=self.when))

    def _without_short_lists(
        self, ranker: Ranker, lookup: IdLookup
    ) -> "tuple[Request, Sequences | None, Sequences | None]":
        """Return the request without a short list of `candidates` or `exclude`, and their codes."""
        changes: dict[str, Any] = {}
        rows = {}
        for name, own_lookup in {"candidates": lookup, "exclude": IdLookup("ignore")}.items():
            given = getattr(self, name)
            if given is None or is_frame(given):
                continue
            changes[name] = as_id_list(given, name)
            # Diversity and exploration choose their pools from the mask.
            needs_mask = name == "candidates" and bool(self.diversity or self.explore)
            if len(changes[name]) <= MAX_OWN_ITEMS and not needs_mask:
                codes = own_lookup.codes(ranker.interactions.item_codes, changes[name], name)
                rows[name] = Sequences.from_table(np.unique(codes)[None])
                changes[name] = None
        request = replace(self, **changes) if changes else self
        return request, rows.get("candidates"), rows.get("exclude")

    def _eligible(
        self, ranker: Ranker, lookup: IdLookup, conditions: tuple[Rule, ...]
    ) -> Eligible | None:
        """Return the items that may be listed for all users alike, or None if all may be."""
        interactions = ranker.interactions
        eligible = ranker.rules.eligible(conditions)
        mask = None
        if self.candidates is not None and not is_frame(self.candidates):
            codes = lookup.codes(interactions.item_codes, self.candidates, "candidates")
            mask = Eligible.among(codes[codes >= 0], interactions.catalogue_size).mask
        if self.exclude is not None and not is_frame(self.exclude):
            codes = interactions.item_codes(as_id_list(self.exclude, "exclude"))
            if mask is None:
                mask = np.ones(interactions.catalogue_size, bool)
            mask[codes[codes >= 0]] = False
        if mask is None:
            return eligible
        return Eligible(mask if eligible is None else mask & eligible.mask)

    def _query(
        self, ranker: Ranker, interactions: Interactions, lookup: IdLookup
    ) -> tuple[Query, Sequences]:
        """Return the users of the request, each with what is their own, and each list's subjects.

        Those are the items of its context, or else the last of a history that is a list.
        """
        if (self.users is None and self.visitors is None) == (self.history is None):
            raise ConfigError("pass either users or history; visitors may replace or join users")
        if self.history is not None:
            query = look_up.query_of_history(interactions, self.history, lookup)
        else:
            query = look_up.query_of_people(interactions, self.users, self.visitors, lookup)
        subjects: Any = int(self.history is not None and not is_frame(self.history))
        if self.context is not None:
            lengths = query.histories.lengths
            query = look_up.with_context(query, self.context, interactions, lookup)
            subjects = query.histories.lengths - lengths
        if is_frame(self.candidates):
            own = look_up.own_items(query, self.candidates, "candidates", interactions, lookup)
            query = replace(query, candidates=own)
        if is_frame(self.exclude):
            quiet = IdLookup("ignore")
            own = look_up.own_items(query, self.exclude, "exclude", interactions, quiet)
            query = query.excluding(own)
        if self.user_features is not None and isinstance(ranker, Engine):
            query = look_up.with_profiles(query, self.user_features, ranker.trained.user_features)
        if self.placement is None or not np.any(subjects):
            return query, Sequences.empty(len(query))
        return query, query.histories.items_only().take(np.arange(len(query)), last=subjects)


def _pin(rule: PlacementRule, ranker: Ranker) -> Pin:
    return Pin(rule.item_code(ranker.rules), int(rule.number), rule.unless_seen)


def unmatched_values(
    ranker: Ranker, where: Texts | None, boost: Mapping[str, float] | None
) -> list[Unmatched]:
    """Return the values in a request's conditions that no item has."""
    if where is None and not boost:
        return []
    return ranker.rules.unmatched((*as_texts(where, "where"), *(boost or ())))


def following_the_visit(asked: EncodedRequest, ranker: Ranker, now: float | None) -> EncodedRequest:
    """Turn the default "live" into "now", for one visitor who is in the middle of a visit."""
    return following_each_visit(asked, ranker, now) if len(asked.query) == 1 else asked


def following_each_visit(
    asked: EncodedRequest, ranker: Ranker, now: float | None
) -> EncodedRequest:
    """Do what `following_the_visit` does for each row, as if it had been asked about alone.

    Only the encoded history shows a visit. The two questions have the same catalogue.
    """
    query = asked.query
    if query.visitors is None or asked.options.when != LIVE.name:
        return asked
    if not isinstance(ranker, Engine) or not ranker.is_ranked(NOW.name):
        return asked
    now = ranker.interactions.newest if now is None else now
    is_in_visit = visit_lengths(query.histories, visit_pause(ranker.day), float(now)) > 0
    if not is_in_visit.any():
        return asked
    assert not asked.options_by_row, "rows that are asked about alone have no context of their own"
    in_visit = replace(asked.options, when=NOW.name)
    if is_in_visit.all():
        return asked._replace(options=in_visit)
    by_row = tuple(in_visit if each else asked.options for each in is_in_visit)
    return asked._replace(options_by_row=by_row)


def default_when(
    ranker: Ranker, *, lists_all_candidates: bool, is_on_site: bool, is_stored_history: bool
) -> str:
    """Return the `when` of a question that names none.

    Args:
        ranker: The model, which must be able to answer it.
        lists_all_candidates: Whether it gives candidates, and only their order is open.
        is_on_site: Whether the model hears the clicks of those it is about as they make them.
        is_stored_history: Whether it is about stored users, with no click added.
    """
    wanted = {SHOWN: lists_all_candidates, LIVE: is_on_site, LATER: is_stored_history}
    for when, is_wanted in wanted.items():
        if is_wanted and ranker.answers(when.name):
            return when.name
    return NOW.name


OPTIONS = {
    each.name: Option(each.name, each.metadata["kind"], each.default, each.metadata["help"])
    for each in fields(Request)
    if each.metadata
}

# These two differ for `audience`, which lists users.
AUDIENCE_SIZE = Option(
    "k", Number(1, 10**10, served_high=10_000), 1000, "The number of users for each item."
)
AUDIENCE_EXCLUDE_SEEN = Option(
    "exclude_seen", Switch(), True, "Leave out the users who have had the item already."
)


def question(*own: Option) -> Callable[[Method], Method]:
    """Mark a method as a question, and put its options' help in place of `{options}` in its docs.

    Its options are those of its parameters that `Request` declares, with the defaults of its
    signature. `own` replaces a declaration for this method alone.
    """
    declared = OPTIONS | {each.name: each for each in own}

    def decorate(method: Method) -> Method:
        parameters = inspect.signature(method).parameters
        options = {
            name: declared[name]._replace(default=parameter.default)
            for name, parameter in parameters.items()
            if name in declared
        }
        vars(method)["options"] = options
        # Python drops docstrings when it runs with -OO.
        if method.__doc__:
            arguments = "\n".join(_documented(each) for each in options.values())
            method.__doc__ = inspect.cleandoc(method.__doc__).replace("    {options}", arguments)
        return _noting_what_is_left_out(method) if "placement" in options else method

    return decorate


def _noting_what_is_left_out(method: Method) -> Method:
    """Make a method get its `placement` as a `PlacementUse`.

    Within the method, `k=10` would look the same whether the caller wrote it or left k out.
    """
    names = options_of(method).keys()

    @wraps(method)
    def noting(*arguments: Any, **given: Any) -> Any:
        if given.get("placement") is not None:
            own = {name for name, value in given.items() if value is not None}
            given["placement"] = PlacementUse(given["placement"], names - own)
        return method(*arguments, **given)

    return noting  # type: ignore[return-value]


def options_of(method: Callable[..., Any]) -> dict[str, Option]:
    """Return the options of a method that is marked with `question`, by name."""
    return vars(method)["options"]


def _documented(declared: Option) -> str:
    """Return an option's entry under `Args:` in a docstring."""
    kind = declared.kind
    text = f"{declared.name}: {declared.help}"
    if isinstance(kind, ItemIds):
        text += " A list of ids, or a frame of `user_id` and `item_id` with each user's own."
    elif isinstance(kind, NumberMap):
        text += f" For example {dict([kind.example])}."
    return textwrap.fill(text, 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
