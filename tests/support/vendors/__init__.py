"""A loopback server that implements each vendor's wire format and delegates generation to a model function.

Usage:

    with VendorServer(lambda call: ModelOutput("hello")) as server:
        markprobe.audit(**server.get_audit_arguments())
"""

from tests.support.vendors.server import APIS, HttpResponse, VendorServer
from tests.support.vendors.wire import ApiCall, ModelOutput

__all__ = ["APIS", "ApiCall", "HttpResponse", "ModelOutput", "VendorServer"]
