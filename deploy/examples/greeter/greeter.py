"""The application that ../rayservice.yaml deploys."""

from starlette.requests import Request

from roost import serve


@serve.deployment
class Greeter:
    greeting = "Hi"

    def reconfigure(self, config: dict[str, str]) -> None:
        self.greeting = config["greeting"]

    def __call__(self, request: Request) -> str:
        return f"{self.greeting}, {request.query_params.get('name', 'world')}\n"


app = Greeter.bind()
