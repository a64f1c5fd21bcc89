"""An adapter for each API. It words the requests and reads the events; sending and timing are the same for all."""

from cbench.harness.client.protocol.apis.adapter import Adapter
from cbench.harness.client.protocol.apis.completions import Chat, Completions
from cbench.harness.client.protocol.apis.embeddings import Embeddings
from cbench.harness.client.protocol.apis.messages import Messages
from cbench.harness.client.protocol.apis.responses import Responses
from cbench.harness.workload.requests import Api

ADAPTERS: dict[Api, Adapter] = {
    "completions": Completions(),
    "chat": Chat(),
    "responses": Responses(),
    "messages": Messages(),
    "embeddings": Embeddings(),
}
