"""The library's front door: `LLM`, and the streams and conversations that it makes."""

from jaxllm.api.llm import LLM

__all__ = ["LLM"]
