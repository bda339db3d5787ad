"""The ways in: the HTTP ingress on Ray Serve, and `moray.LLM`."""

from typing import Any


def build_app(args: dict[str, Any]) -> Any:
    """The Ray Serve application for `args`, which are the settings of `moray serve`.

    Requests arrive through Serve's proxy, within the same limits as on a port.
    If `args` has a `port`, each ingress replica also listens there itself.
    """
    from moray.api.serve.deployments import application  # here, so that `moray.LLM` does not import Serve
    from moray.config.serve import ServeConfig

    config = ServeConfig.parse(args)
    config.speculative_config.check_for_server()
    return application(config, listen="port" in config.model_fields_set)
