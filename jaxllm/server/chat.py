"""The one kind of request that every chat protocol is translated to."""

from typing import Any, NamedTuple

from jaxllm.engine.request import Request
from jaxllm.options import Options
from jaxllm.server.fields import Fields
from jaxllm.server.options import Given, blaming_option, given_options
from jaxllm.server.service import Service
from jaxllm.text.reply import ChatPrompt


class Chat(NamedTuple):
    """A conversation as the library takes it. The reply comes back in its chunks' `deltas`."""

    field: str  # the one that held the messages
    messages: list[dict[str, Any]]
    options: list[Given]  # those that the protocol has its own fields for

    def prompt(self, service: Service, body: Fields) -> ChatPrompt:
        given, options = self._options(service, body)
        with blaming_option(given, otherwise=self.field):
            return service.inputs.chat_prompt(self.messages, options)

    def requests(self, service: Service, body: Fields) -> list[Request]:
        given, options = self._options(service, body)
        with blaming_option(given, otherwise=self.field):
            request = service.inputs.chat(self.messages, options)
        return service.samples(body, [request], self.field)

    def _options(self, service: Service, body: Fields) -> tuple[list[Given], Options]:
        given = [*given_options(body, chat=True), *self.options]
        return given, service.options(body, given)
