"""Configures HAProxy to stand in front of llama-server replicas. docs/replicas.md describes its rules."""

import json
import os
import shutil
from collections.abc import Sequence

from .._errors import UnsupportedError

BUFFER_BYTES = 1 << 20  # HAProxy sees this much of a request before it chooses a replica.
OPENING_BYTES = 1 << 18  # At most this much of a prompt is hashed to identify its chat.
CHATS_KEPT_TOGETHER = 8  # Further chats with the same prefix are spread over the replicas.
RUNNING_PER_PREFIX = 2  # A new chat goes to its prefix's replica only if at most this many requests then share it.
RUNNING_PER_CHAT = 4  # More concurrent requests than this with one opening are taken for different chats.

# These PCRE patterns read JSON, because HAProxy's json_query cannot return an array or a string with most \u escapes.
# They accept a body that is cut short and never backtrack. \x22 and \x5c are the quote and the backslash, which
# HAProxy's own parser would consume. A pattern that uses _VALUE starts with _NESTED, which is its group 1.
_STRING = r"\x22(?:[^\x22\x5c]++|\x5c.?)*+(?:\x22|$)"
_NESTED = rf"(?(DEFINE)([[{{](?:[^][{{}}\x22]++|{_STRING}|(?1))*+(?:[]}}]|$)))"
_VALUE = rf"(?:{_STRING}|(?1)|[\w.+-]++)"


def _up_to_value(names: str) -> str:
    """Returns a pattern for an object's text up to the value of the first field that has one of the names."""
    key = rf"\x22(?:{names})\x22\s*+:\s*+"
    return rf"\s*+\{{(?:\s*+(?!{key}){_STRING}\s*+:\s*+{_VALUE}\s*+,)*+\s*+{key}"


def _keep(pattern: str) -> str:
    """Returns a converter that keeps the pattern's only group, or nothing if the text does not start with a match."""
    return rf'regsub("(?s){_NESTED}^(?:{pattern})?.*","\2")'


def _field(names: str) -> str:
    return _keep(f"{_up_to_value(names)}({_VALUE})")


# A chat's opening is all that precedes its first answer. That is the same in each of its turns.
_IS_ANSWER = rf"{_up_to_value('role')}\x22assistant|{_up_to_value('type')}\x22(?:function_call|reasoning)"
_OPENING_OF_MESSAGES = _keep(rf"({_STRING}|\[(?:(?!{_IS_ANSWER})\s*+(?1)\s*+,?)*+)")

# In a bare prompt, the chat template marks the first answer. Without such a mark, the first bytes are the opening.
_ANSWER_MARK = r"(?i:(?:>|\|)(?:assistant|model)\b|\[/INST\])"
_OPENING_OF_TEXT = _keep(rf"(.*?{_ANSWER_MARK}|.{{256}}|.{{0,64}})")

# Clients move `cache_control` from turn to turn, and send the same text now as a string and now as a list of parts.
_TEXT_ONLY = (
    r'regsub("\x22cache_control\x22\s*+:\s*+\{[^{}]{0,99}+\}|\x22(?:role|user|type|message|content|(?:input_)?text)\x22'
    r'|[][{}:,\x22]\s*+","",g)'
)


def find_haproxy() -> str:
    # Debian installs the program in a folder that only root has on the PATH.
    if program := shutil.which("haproxy", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])):
        return program
    raise UnsupportedError(
        "--replicas needs HAProxy 2.6 or later: install the package haproxy (apt-get install haproxy)"
    )


def _error(status: int, kind: str, message: str) -> str:
    """Returns HAProxy's description of a response in the form of llama-server's errors."""
    body = json.dumps({"error": {"code": status, "message": message, "type": kind}})
    return f"status {status} content-type application/json string '{body}'"


def _defaults(replicas: int) -> str:
    return f"""
global
    nbthread 1
    fd-hard-limit 65536
    tune.bufsize {BUFFER_BYTES}

defaults
    mode http
    option http-buffer-request
    option http-no-delay
    option abortonclose
    # A connection that a replica is just closing would fail a request that cannot be retried, so none is reused.
    option http-server-close
    http-reuse never
    retry-on conn-failure
    retries {replicas}
    option redispatch 1
    # A request may wait or run for any time. 24 days is the most that HAProxy takes.
    timeout client 24d
    timeout server 24d
    timeout connect 1m
    timeout check 1h
    timeout http-request 1h
    timeout http-keep-alive 1m
    http-error {_error(502, "server_error", "the replica ended before it answered")}
    http-error {_error(503, "unavailable_error", "no replica for this request is running: one is being restarted")}
"""


def _frontend(listeners: Sequence[int]) -> str:
    binds = "\n    ".join(f"bind fd@{descriptor}" for descriptor in listeners)
    return f"""
frontend clients
    {binds}
    default_backend replicas
    http-request set-var(txn.path) path,url_dec

    # llama-server refuses a foreign Host only on loopback, where it is a sign of DNS rebinding. The replicas are always
    # on loopback, so a request to another address gets a Host that they accept and that no web page can have.
    acl to_loopback dst 127.0.0.0/8 ::1
    http-request set-var(txn.host) req.fhdr(host),lower
    acl same_origin 'req.fhdr(origin),lower,regsub(^[a-z]+://,),strcmp(txn.host)' eq 0
    http-request set-header Origin http://localhost:0 if !to_loopback same_origin
    http-request set-header Host localhost:0 if !to_loopback

    # A resumable stream lives in one replica, which follows from its id. A look-up may leave out the id's "::model".
    acl looks_up_streams var(txn.path) -m end /v1/streams/lookup
    http-request set-var(txn.stream) req.fhdr(x-conversation-id)
    http-request set-var(txn.stream) url_param(conv_id),url_dec(1) if {{ var(txn.path) -m end /v1/stream }}
    http-request set-var(txn.stream) 'req.body,json_query($.conversation_ids[0])' if looks_up_streams
    acl has_stream var(txn.stream) -m len gt 0
    http-request set-var(txn.pin) 'var(txn.stream),regsub(::.*,),xxh3' if has_stream
"""


def _routes_of_one_server(replicas: int) -> str:
    """Returns the frontend's rules for the routes that read or change the state of a single server."""
    refusals = {
        "METH_POST { var(txn.path) -m end /lora-adapters }": (
            "this would change the adapters of only one replica: choose them with the field lora of each request"
        ),
        "METH_POST { var(txn.path) -m end /chat/completions/control } !has_stream": (
            "only one replica knows the completion: send the same X-Conversation-Id header with both requests"
        ),
        "looks_up_streams { 'req.body,json_query($.conversation_ids[1])' -m found }": (
            "the streams may be on different replicas: look up one id at a time"
        ),
        "reports asks_for_replica !names_replica": f"there is no such replica: ?replica= takes 1 to {replicas}",
    }
    lines = [
        "acl reports var(txn.path) -m end /metrics /slots",
        "acl reports url -m reg /props[?](.*&)?replica=",
        "acl asks_for_replica url_param(replica) -m found",
        f"acl names_replica url_param(replica) -m str {' '.join(str(i + 1) for i in range(replicas))}",
        *(
            f"http-request return {_error(501, 'not_supported_error', cause)} if !METH_OPTIONS {condition}"
            for condition, cause in refusals.items()
        ),
        "acl acts_on_slot var(txn.path) -m reg /slots/[0-9]+$",
        "http-request set-var(txn.slot) var(txn.path),regsub(.*/,) if acts_on_slot",
        f"http-request set-var(txn.slot) 'req.body,{_field('id_slot')}' if !acts_on_slot !has_stream",
        f"http-request set-var(txn.only) var(txn.slot),mod({replicas}),add(1) if {{ var(txn.slot) -m reg ^[0-9]+$ }}",
        "http-request set-var(txn.only) url_param(replica) if reports names_replica",
        "http-request set-var(txn.only) int(1) if reports !names_replica",
        f'http-response set-header X-Replica "%[var(txn.only)] of {replicas}" if {{ var(txn.only) -m found }}',
        "use_backend only%[var(txn.only)] if { var(txn.only) -m found }",
    ]
    return "".join(f"    {line}\n" for line in lines)


def _keys() -> str:
    """Returns the backend's rules that hash a request's chat into txn.chat, and its first bytes into txn.prefix."""
    cut = f"bytes(0,{OPENING_BYTES})"
    system = f"req.body,{_field('system|instructions')},bytes(0,4096),{_TEXT_ONLY}"
    return f"""
    acl is_chat var(txn.path) -m end /chat/completions /responses /v1/messages
    acl is_text var(txn.path) -m end /completion /completions
    acl is_infill var(txn.path) -m end /infill
    http-request set-var(req.text) 'req.body,{_field("messages|input")},{cut}' if is_chat
    http-request set-var(req.text) 'req.body,{_field("prompt")},{cut}' if is_text !is_chat
    http-request set-var(req.text) 'req.body,{_field("input_prefix")},{cut}' if is_infill
    acl has_prompt var(req.text) -m len gt 0
    http-request set-var(req.text) 'var(req.text),{_OPENING_OF_MESSAGES},{_TEXT_ONLY}' if has_prompt is_chat
    http-request set-var(req.text) 'var(req.text),{_OPENING_OF_TEXT}' if has_prompt !is_chat
    http-request set-var(req.start) '{system},concat(,req.text),bytes(0,256)' if has_prompt is_chat
    http-request set-var(req.start) var(req.text),bytes(0,64) if has_prompt !is_chat

    # The salt is hashed too, so that where a request goes tells nothing of another salt's prompts.
    http-request set-var(req.salt) 'req.body,{_field("metadata")},{_field("cache_salt")}' if has_prompt
    http-request set-var(req.salt) 'req.body,{_field("cache_salt")},concat(,req.salt)' if has_prompt
    acl has_salt var(req.salt) -m sub '"'
    http-request set-var(txn.chat) 'var(req.text),concat(/,req.salt),xxh3' if has_prompt
    http-request set-var(txn.prefix) 'var(req.start),concat(/,req.salt),xxh3' if has_prompt
    http-request unset-var(req.text)
    acl has_keys var(txn.chat) -m found
"""


def _affinity(replicas: int, requires_salt: bool) -> str:
    """Returns the backend's rules that keep a chat, and the first chats with the same prefix, on one replica."""
    pins = "".join(
        f"    use-server replica{i + 1} if {{ var(txn.pin),and({2**32 - 1}),mod({replicas}) eq {i} }}\n"
        for i in range(replicas)
    )
    return f"""
    # A private request is not recorded in the stick tables. Nor is a request that overflows the buffer, where its salt
    # may be unseen: unless its chat is already known, the chat's hash chooses its replica.
    acl is_cut req.body_len ge {BUFFER_BYTES * 9 // 10}
    acl is_private 'req.body,{_field("cache_prompt")}' -m str false
    acl is_known var(txn.chat),table_server_id(replicas) gt 0
    acl is_pinned var(txn.pin) -m found
    http-request set-var(txn.pin) var(txn.chat) if has_keys is_cut !has_salt !is_known !is_pinned
    http-request unset-var(txn.chat) if is_private{" || !has_salt" if requires_salt else ""}
    http-request unset-var(txn.chat) if is_pinned

    http-request track-sc0 var(txn.chat) if has_keys
    http-request track-sc1 var(txn.prefix) table prefixes if has_keys
    http-request sc-inc-gpc0(1) if has_keys !is_known
    acl is_one_chat sc0_conn_cur le {RUNNING_PER_CHAT}
    acl is_crowded sc1_get_gpc0 gt {CHATS_KEPT_TOGETHER}
    acl is_crowded sc1_conn_cur gt {RUNNING_PER_PREFIX}
    stick on var(txn.chat) if has_keys is_one_chat
    stick on var(txn.prefix) table prefixes if has_keys !is_crowded
{pins}"""


def configuration(listeners: Sequence[int], addresses: Sequence[str], requires_salt: bool) -> str:
    """Returns HAProxy's configuration. HAProxy inherits bound sockets, so no user input needs quoting here.

    listeners: the file descriptors of bound sockets.
    addresses: the replicas, each as HOST:PORT.
    """
    count = len(addresses)
    servers = "".join(f"    server replica{i} {address} check\n" for i, address in enumerate(addresses, 1))
    each_alone = "".join(
        f"\nbackend only{i}\n    retries 0\n    server replica {address}\n" for i, address in enumerate(addresses, 1)
    )
    return f"""{_defaults(count)}{_frontend(listeners)}{_routes_of_one_server(count) if count > 1 else ""}
backend replicas
    balance leastconn
    stick-table type string len 20 size 100k expire 24h store conn_cur,server_id
    # While it loads, llama-server answers every route with 503. Under --api-prefix, this route is then not found.
    option httpchk
    http-check send meth GET uri /health hdr Host localhost
    http-check expect ! status 503
    default-server inter 500ms fall 1 rise 1
{servers}{_keys()}{_affinity(count, requires_salt)}
backend prefixes
    stick-table type string len 20 size 100k expire 24h store conn_cur,gpc0,server_id
{each_alone}"""
