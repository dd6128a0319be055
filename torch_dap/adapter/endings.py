"""disconnect and terminate. A launched program ends with its session; an attached one always lives on."""

import asyncio

from .framing import Json
from .session import Session


async def disconnect(session: Session, arguments: Json) -> Json:
    if _is_attached(session):
        arguments = {**arguments, "terminateDebuggee": False}
    await session.end_upstream(arguments)
    # After this handler's response has gone out.
    asyncio.get_running_loop().call_soon(session.finish)
    return {}


async def terminate(session: Session, arguments: Json) -> Json:
    if _is_attached(session):
        await session.end_upstream({"terminateDebuggee": False})
        session.announce_end()
        return {}
    if session.family is not None and not (session.is_child or session.family.interrupts_on_terminate):
        session.family.kill_children()
    return await session.upstream.request("terminate", arguments)


def _is_attached(session: Session) -> bool:
    return session.family is not None and not session.family.launched
