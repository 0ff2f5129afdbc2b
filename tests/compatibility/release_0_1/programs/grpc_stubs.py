import json
import os

import grpc
from google.protobuf.json_format import MessageToDict

from volery.protos import admin_pb2, admin_pb2_grpc, volery_pb2, volery_pb2_grpc

key = [("authorization", f"Bearer {os.environ['VOLERY_API_KEY']}")]
admin_key = [("authorization", f"Bearer {os.environ['VOLERY_ADMIN_KEY']}")]
request = volery_pb2.GenerateRequest(
    token_ids={"ids": [504, 3575, 282, 4649, 314]},
    params=volery_pb2.SamplingParams(max_tokens=4, temperature=0, logprobs=0),
)
with grpc.insecure_channel(os.environ["ADDRESS"]) as channel:
    stub, admin = volery_pb2_grpc.VoleryStub(channel), admin_pb2_grpc.AdminStub(channel)
    pieces = stub.GenerateStream(request, metadata=key)
    tenant = next(admin.ListTenants(admin_pb2.ListTenantsRequest(), metadata=admin_key))
    seen = {
        "stream": "".join(piece.choices[0].text for piece in pieces),
        "generate": MessageToDict(stub.Generate(request, metadata=key).choices[0]),
        "status": stub.Status(volery_pb2.StatusRequest(), metadata=key).model,
        "tenant": [tenant.name, MessageToDict(tenant.terms)],
    }
    try:
        stub.Generate(request)
    except grpc.RpcError as error:
        seen["no key"] = error.code().name
print(json.dumps(seen))
