"""The options of every question, declared once, and their translation into integer codes.

To add an option, give it a field in `Request`, add it to the signatures of the methods that take
it, and obey it. Its check, docstring, flag and server field follow from the declaration.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from mindrec.data.events import as_pairs, is_frame
from mindrec.data.ids import as_id_list, canonical_text
from mindrec.data.queries import Query
from mindrec.data.visits import visit_pause
from mindrec.engine import Engine
from mindrec.errors import ConfigError, warn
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
    SwitchOrDuration,
    as_texts,
    option,
)
from mindrec.ranking.listing import Ranker
from mindrec.ranking.recent import visit_lengths
from mindrec.ranking.rules import Boost, Exploration, Options, Rule, rule_at
from mindrec.ranking.whens import LATER, LIVE, NOW, SHOWN, VECTORS, WHENS
from mindrec.retrieval.index import Eligible

# A later page costs as much as all the pages before it, so their number is limited.
MAX_EARLIER_PAGES = 100
MAX_OFFSET = 10_000

Ids = Iterable[Any]
Texts = str | Iterable[str]
Method = TypeVar("Method", bound=Callable[..., Any])


class EncodedRequest(NamedTuple):
    """A checked request in integer codes.

    `attributes` are the columns to show, spelled as they were asked for. `unknown` holds the raw
    ids that the model does not know.
    """

    query: Query
    options: Options
    attributes: tuple[str, ...] = ()
    unknown: tuple[Any, ...] = ()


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
    exclude_seen: bool | str = option(
        SwitchOrDuration(),
        True,
        "Leave out what is in the user's history. With a duration such as 14d, leave out only what "
        "they saw in that time.",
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
        NumberMap("condition", "factor", Number(1e-9, 1e9), example=("brand=acme", 1.5)),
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

    def encode(self, ranker: Ranker) -> EncodedRequest:
        """Check the request, and translate it into the codes of this ranker's view for it."""
        if self.when is None:
            encoded = self.with_default_when(ranker).encode(ranker)
            return following_the_visit(encoded, ranker, self.now)
        ranker = ranker.view(self.when)
        lookup = IdLookup(self.on_unknown)
        options = self.options(ranker, lookup)
        query = self._query(ranker, lookup)
        return EncodedRequest(query, options, self.shown(ranker), tuple(lookup.unknown))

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

    def options(self, ranker: Ranker, lookup: IdLookup) -> Options:
        """Check a request that has a `when`, and translate what is the same for all its users."""
        self._check()
        ranker = ranker.view(self.when)
        if self.diversity or self.diversify_by != "interest":
            ranker.require_grouping(self.diversify_by)
        embargo = ranker.rules.embargo(ranker.interactions.clock, self._now(ranker))
        eligible = self._eligible(ranker, lookup, embargo)
        if self.warns_of_rules:
            for unmatched in unmatched_values(ranker, self.where, self.boost):
                warn(str(unmatched))
        listable = ranker.interactions.catalogue_size if eligible is None else eligible.count
        has_duration = isinstance(self.exclude_seen, str)
        seen_since = None
        if has_duration:
            duration = ranker.interactions.duration(self.exclude_seen, "exclude_seen")
            seen_since = self._now(ranker) - duration
        max_per = tuple(self.max_per.items()) if self.max_per else ()
        for name, _ in max_per:
            ranker.rules.attributes.name(name)
        return Options(
            k=min(int(self.k), listable),
            exclude_seen=not has_duration and bool(self.exclude_seen),
            seen_since=seen_since,
            when=self._when(ranker),
            eligible=eligible,
            boost=self._boost(ranker),
            diversity=self.diversity,
            diversify_by=self.diversify_by,
            max_per=max_per,
            max_shown=self.max_shown,
            offset=int(self.offset),
            exploration=self._exploration(ranker),
            for_accounts=self.users is not None,
            embargo=embargo,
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

    def _rule(self, condition: str, ranker: Ranker) -> Rule:
        return rule_at(condition, ranker.interactions.clock, self._now(ranker))

    def _boost(self, ranker: Ranker) -> Boost | None:
        if not self.boost and self.value is None:
            return None
        given = self.boost or {}
        factors = tuple((self._rule(text, ranker), factor) for text, factor in given.items())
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

    def _eligible(
        self, ranker: Ranker, lookup: IdLookup, embargo: tuple[Rule, ...]
    ) -> Eligible | None:
        """Return the items that may be listed for all users alike, or None if all may be."""
        interactions = ranker.interactions
        where = tuple(self._rule(text, ranker) for text in as_texts(self.where, "where"))
        eligible = ranker.rules.eligible(where + embargo)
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

    def _query(self, ranker: Ranker, lookup: IdLookup) -> Query:
        """Return the users of the request, each with what is their own."""
        interactions = ranker.interactions
        if (self.users is None and self.visitors is None) == (self.history is None):
            raise ConfigError("pass either users or history; visitors may replace or join users")
        if self.history is not None:
            query = look_up.query_of_history(interactions, self.history, lookup)
        else:
            query = look_up.query_of_people(interactions, self.users, self.visitors, lookup)
        if self.context is not None:
            query = look_up.with_context(query, self.context, interactions, lookup)
        if is_frame(self.candidates):
            own = look_up.own_items(query, self.candidates, "candidates", interactions, lookup)
            query = replace(query, candidates=own)
        if is_frame(self.exclude):
            quiet = IdLookup("ignore")
            own = look_up.own_items(query, self.exclude, "exclude", interactions, quiet)
            query = query.excluding(own)
        if self.user_features is not None and isinstance(ranker, Engine):
            query = look_up.with_profiles(query, self.user_features, ranker.trained.user_features)
        return query


def unmatched_values(
    ranker: Ranker, where: Texts | None, boost: Mapping[str, float] | None
) -> list[Unmatched]:
    """Return the values in a request's conditions that no item has."""
    if where is None and not boost:
        return []
    return ranker.rules.unmatched((*as_texts(where, "where"), *(boost or ())))


def following_the_visit(asked: EncodedRequest, ranker: Ranker, now: float | None) -> EncodedRequest:
    """Turn the default "live" into "now", for one visitor who is in the middle of a visit.

    Only the encoded history shows that. The two questions have the same catalogue.
    """
    query = asked.query
    is_one_visitor = query.visitors is not None and len(query) == 1
    if not is_one_visitor or asked.options.when != LIVE.name:
        return asked
    if not isinstance(ranker, Engine) or not ranker.is_ranked(NOW.name):
        return asked
    now = ranker.interactions.newest if now is None else now
    if not visit_lengths(query.histories, visit_pause(ranker.day), float(now)).item():
        return asked
    return asked._replace(options=replace(asked.options, when=NOW.name))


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
        return method

    return decorate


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
