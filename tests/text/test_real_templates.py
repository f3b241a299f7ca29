"""The public templates and vocabularies that come with llama.cpp's source."""

import os
from pathlib import Path

import pytest

from jaxllm.checkpoints.tokenizers import read_tokenizer
from jaxllm.text import markup
from tests.text.replies import ARGUMENTS, TOOLS, USER, Model, calls_of, check_round_trip, check_turn

pytestmark = pytest.mark.sweep
