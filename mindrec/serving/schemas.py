"""Requests and responses. The limits here are the server's; the library's own are higher."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_BODY_BYTES = 2**20
MAX_K = 1000
MAX_HISTORY = 10_000
MAX_ITEM_LIST = 100_000

Id = int | Annotated[str, Field(max_length=1000)]


class Request(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    k: int = Field(10, ge=1, le=MAX_K)


class RecommendRequest(Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"history": [50, 181], "k": 10}]})

    user: Id | None = None
    history: list[Id] | None = Field(None, max_length=MAX_HISTORY, description="Item ids, oldest first")
    exclude_seen: bool = True
    candidates: list[Id] | None = Field(None, max_length=MAX_ITEM_LIST)
    exclude: list[Id] | None = Field(None, max_length=MAX_ITEM_LIST)
    diversity: float = Field(0.0, ge=0, le=1)
    diversify_by: str = Field("interest", max_length=1000)
    on_unknown: Literal["warn", "raise", "ignore"] = "warn"

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if (self.user is None) == (self.history is None):
            raise ValueError("pass either user or history")
        return self

    @property
    def users(self) -> list[Id] | None:
        return None if self.user is None else [self.user]


class ExplainRequest(RecommendRequest):
    clicks: int = Field(3, ge=1, le=50)


class SimilarRequest(Request):
    item: Id


class Scored(BaseModel):
    item_id: Id
    score: float
    rank: int


class Recommended(Scored):
    interest: int | None = Field(description="Null for a popular item, given where no click is known")


class Click(BaseModel):
    item_id: Id
    age: int
    weight: float


class Explained(Recommended):
    clicks: list[Click]


class Recommendations(BaseModel):
    items: list[Recommended]
    unknown: list[Id] = Field([], description="Ids that the model does not know; absent if there are none")


class Explanations(BaseModel):
    items: list[Explained]
    unknown: list[Id] = []


class Similar(BaseModel):
    items: list[Scored]
