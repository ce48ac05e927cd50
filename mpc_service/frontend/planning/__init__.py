"""Turns a draft job into a plan, from what the parties publish. It needs neither the database nor a request."""

from mpc_service.frontend.planning.planner import Origin, make_plan

__all__ = ["Origin", "make_plan"]
