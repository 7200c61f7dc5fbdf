"""How to start llama-server."""

from collections.abc import Mapping

from discover.records.base import Field, Items, Record, Variables


class LaunchSpec(Record):
    argv: Items[str]
    env: Variables = Field(repr=False)
    unset: Items[str]
    names: Items[str]  # the chosen devices, as the child will call them

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The child's whole environment, given `os.environ` for example."""
        return {key: value for key, value in inherited.items() if key not in self.unset} | self.env
