"""The plan: selects the next samples to request, and derives a conclusion from the evidence.

`state.py` defines the stage interface, `registry.py` lists the tests, and `schedule.py` runs them.
"""

from markprobe_analysis.plan.cost import CostEstimate, estimate_cost
from markprobe_analysis.plan.options import resolve_options
from markprobe_analysis.plan.registry import TESTS
from markprobe_analysis.plan.schedule import VERSION, Scheduler
from markprobe_analysis.plan.verdict import Conclusion, build_conclusion

__all__ = [
    "TESTS",
    "VERSION",
    "Conclusion",
    "CostEstimate",
    "Scheduler",
    "build_conclusion",
    "estimate_cost",
    "resolve_options",
]
