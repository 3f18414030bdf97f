"""receiver.py PORT LOG CA CERT KEY: an OTLP receiver from OpenTelemetry's own stubs.

It checks the rules of the dictionary, and logs a line of JSON for each profile that it takes. It turns
down, for good, a request that has a function named `unwelcome`.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from opentelemetry.proto.collector.profiles.v1development import profiles_service_pb2 as messages
from opentelemetry.proto.collector.profiles.v1development import profiles_service_pb2_grpc as service

port, log, *secrets = sys.argv[1:]


def plain(value):
    return getattr(value, value.WhichOneof("value"))


def decode(request):
    tables = request.dictionary
    strings = tables.string_table
    assert strings[0] == "" and len(set(strings)) == len(strings)
    for name in ["mapping", "location", "function", "link", "attribute", "stack"]:
        entries = [entry.SerializeToString() for entry in getattr(tables, name + "_table")]
        assert entries[0] == b"" and len(set(entries)) == len(entries), name

    def attributes(indices):
        entries = [tables.attribute_table[index] for index in indices]
        return {strings[entry.key_strindex]: plain(entry.value) for entry in entries}

    def frame(location):
        function = tables.function_table[location.lines[0].function_index]
        return strings[function.name_strindex], attributes(location.attribute_indices)["profile.frame.type"]

    frames = [None, *map(frame, tables.location_table[1:])]
    for resource in request.resource_profiles:
        for profile in resource.scope_profiles[0].profiles:
            assert len(profile.profile_id) == 16 and profile.time_unix_nano and profile.duration_nano
            assert all("thread.id" in attributes(sample.attribute_indices) for sample in profile.samples)
            yield {
                "id": profile.profile_id.hex(),
                "type": strings[profile.sample_type.type_strindex],
                "resource": {each.key: plain(each.value) for each in resource.resource.attributes},
                "samples": [
                    (
                        [frames[index] for index in tables.stack_table[sample.stack_index].location_indices],
                        *sample.values,
                    )
                    for sample in profile.samples
                ],
            }


class Receiver(service.ProfilesServiceServicer):
    def Export(self, request, context):
        if dict(context.invocation_metadata()).get("authorization") != "Bearer right":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "who is there?")
        if "unwelcome" in request.dictionary.string_table:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not that one")
        lines = "".join(json.dumps(profile) + "\n" for profile in decode(request))
        with open(log, "a") as out:
            out.write(lines)
        return messages.ExportProfilesServiceResponse()


authority, certificate, key = (Path(path).read_bytes() for path in secrets)
server = grpc.server(ThreadPoolExecutor(1))
service.add_ProfilesServiceServicer_to_server(Receiver(), server)
server.add_secure_port(
    f"127.0.0.1:{port}", grpc.ssl_server_credentials([(key, certificate)], authority, True)
)
server.start()
server.wait_for_termination()
