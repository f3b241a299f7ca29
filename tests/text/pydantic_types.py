"""Everyday types, for which Pydantic writes the schemas."""

import datetime
import enum
import ipaddress
import re
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(NamedTuple):
    x: float
    y: float


class Circle(BaseModel):
    kind: Literal["circle"]
    radius: pydantic.PositiveFloat


class Label(BaseModel):
    kind: Literal["label"]
    text: str = "none"


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


TYPES = {
    "text": Annotated[str, Field(min_length=1, max_length=9, description="A title.")],
    "pattern": Annotated[str, Field(pattern=r"^\w+-\d{2}$")],
    "path": Path,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "base64url": pydantic.Base64UrlBytes,
    "secret": pydantic.SecretStr,
    "uuid": UUID,
    "uuid4": pydantic.UUID4,
    "uuid7": pydantic.UUID7,
    "decimal": Decimal,
    "money": Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
    "fraction": Fraction,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "aware_datetime": pydantic.AwareDatetime,
    "duration": datetime.timedelta,
    "url": pydantic.AnyUrl,
    "http_url": pydantic.HttpUrl,
    "email": pydantic.EmailStr,
    "name_email": pydantic.NameEmail,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "any_ip": pydantic.IPvAnyAddress,
    "interface": ipaddress.IPv4Interface,
    "network": ipaddress.IPv4Network,
    "regex": re.Pattern,
    "json": pydantic.Json[list[int]],
    "size": pydantic.ByteSize,
    "bounded": Annotated[int, Field(gt=0, le=100, multiple_of=5)],
    "optional": float | None,
    "literal": Literal["a", 1, True],
    "enum": Colour,
    "any": Any,
    "json_value": pydantic.JsonValue,
    "list": Annotated[list[Level], Field(min_length=1, max_length=3)],
    "deque": deque[bool],
    "tuple": tuple[int, str],
    "named_tuple": Point,
    "int_set": set[int],
    "text_set": frozenset[str],
    "enum_set": set[Colour],
    "dict": dict[str, Any],
    "enum_dict": dict[Colour, int],
    "int_enum_dict": dict[Level, str],
    "literal_dict": dict[Literal["a", "b"], list[int]],
    "uuid_dict": dict[UUID, bool],
    "date_dict": dict[datetime.date, float],
    "short_key_dict": dict[Annotated[str, Field(max_length=3)], int],
    "union": int | str | Circle,
    "tagged": Annotated[Circle | Label, Field(discriminator="kind")],
    "tree": Tree,
}
MODELS = {name: pydantic.create_model(name, value=(kind, ...)) for name, kind in TYPES.items()}
