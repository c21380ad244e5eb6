"""Options that the server gives every request, so that its callers need not repeat them."""

from typing import Any, TypeVar

from pydantic import ValidationError

from mindrec.data.ids import visitor_token
from mindrec.errors import ConfigError
from mindrec.models.options import as_texts
from mindrec.serving import schemas

BodyT = TypeVar("BodyT", bound=schemas.Body)


class Defaults:
    """Default fields, from a JSON object in the form of a request to /recommend.

    A request's own field replaces the default, except for the business's rules, which no caller
    should lift by accident: its `where` and `exclude` are added to the default ones, and its
    `boost` and `max_per` replace only the entries that it names.
    """

    def __init__(self, text: str = "{}") -> None:
        try:
            given = schemas.DefaultOptions.model_validate_json(text)
        except ValidationError as error:
            faults = schemas.describe_faults(error.errors())
            raise ConfigError(
                f'the defaults must be a JSON object such as {{"where": "stock>0"}} ({faults})'
            ) from None
        self.fields = given.model_dump(exclude_unset=True, exclude_none=True)
        self.conditions = len(as_texts(given.where, "where")) + len(given.boost or ())

    def applied_to(self, body: BodyT) -> BodyT:
        """Returns the body with each default that its route has a field for."""
        fields = vars(body)
        changes = {}
        for name, default in self.fields.items():
            # An audience lists users, so options such as k mean something else there.
            is_for_items = isinstance(body, schemas.AudienceRequest) and name != "string_ids"
            if name in fields and not is_for_items:
                is_given = name in body.model_fields_set
                changes[name] = _combined(name, default, body) if is_given else default
        return body.model_copy(update=changes) if changes else body


def _combined(name: str, default: Any, body: Any) -> Any:
    own = getattr(body, name)
    if name == "where":
        return [*as_texts(default, name), *as_texts(own, name)]
    if name == "exclude" and isinstance(own, dict):
        keys = (visitor_token(visitor) if user is None else user for user, visitor in body.pairs())
        return {str(key): default for key in keys} | {
            user: default + items for user, items in own.items()
        }
    if name == "exclude":
        return default + (own or [])
    if name in ("boost", "max_per"):
        return default | (own or {})
    return own
