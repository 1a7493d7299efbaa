"""An Ariadne server: python graphql_server.py ADDRESS CERTIFICATE."""

import sys

import uvicorn
from ariadne import MutationType, QueryType, make_executable_schema
from ariadne.asgi import GraphQL

SCHEMA = """
type Query { a(s: String): Int, b(s: String): Int, ran: [String] }
type Mutation { a(s: String): Int, b(s: String): Int }
"""
ran = []
query, mutation = QueryType(), MutationType()
query.set_field("ran", lambda *_: [ran.pop() for _ in list(ran)])
for name in "ab":
    mutation.set_field(name, lambda _, info, **__: ran.append(info.field_name))
app = GraphQL(make_executable_schema(SCHEMA, query, mutation), execute_get_queries=True)
uvicorn.run(app, host=sys.argv[1], port=443, ssl_certfile=sys.argv[2], access_log=False)
