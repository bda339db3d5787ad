"""Fitting what agents ask of every model to what this one's chat template can express."""

from moray.api.protocol.ignored import IgnoredFields
from moray.frontend.conversation import EFFORTS, Effort
from moray.frontend.frontend import Frontend


def fit_effort(frontend: Frontend, wanted: Effort, param: str, ignored: IgnoredFields) -> Effort | None:
    """Agents ask every model for an effort, so it is a hint: the model gets the nearest one that it has.

    Where it cannot turn its reasoning on or off as asked, `param` is named as ignored.
    """
    efforts = [effort for effort in EFFORTS if effort in frontend.template.efforts]
    alike = [effort for effort in efforts if (effort == "none") == (wanted == "none")]
    if not alike:
        ignored.add(param)
    return min(alike or efforts, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)), default=None)
