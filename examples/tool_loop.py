"""A tool-calling loop. First run `tq-serve ibm-granite/granite-4.0-350m`, and give its address if it is another."""

import json
import sys
from typing import Any

from openai import OpenAI

STOCK = {"apples": 41, "pears": 7}
fruit = {"type": "object", "properties": {"fruit": {"enum": list(STOCK)}}, "required": ["fruit"]}
function = {"name": "count_stock", "description": "How many of a fruit are in stock", "parameters": fruit}
tools: Any = [{"type": "function", "function": function | {"strict": True}}]

client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://localhost:8000/v1", api_key="none")
model = client.models.list().data[0].id
messages: list[Any] = [{"role": "user", "content": "How many pears are in stock?"}]
for _ in range(5):
    reply = client.chat.completions.create(model=model, messages=messages, tools=tools, max_tokens=200)
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        break
    for call in (asked for asked in message.tool_calls if asked.type == "function"):
        count = STOCK[json.loads(call.function.arguments)["fruit"]]
        print(f"{call.function.name}({call.function.arguments}) = {count}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"count": count})})
print(message.content)
