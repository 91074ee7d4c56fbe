"""Ready queries, for the SQL screen and the docs."""

_WRITTEN = {
    "Time by operator": """
SELECT op_type, count(*) AS runs, sum(dur_ns) AS total_ns, max(dur_ns) AS longest_ns
FROM tasks WHERE kind = 'kernel' GROUP BY op_type ORDER BY total_ns DESC""",
    "Slowest tasks": """
SELECT id AS task_id, name, stream, dur_ns, line
FROM tasks WHERE kind != 'wait' ORDER BY dur_ns DESC LIMIT 100""",
    "Faults": """
SELECT task_id, code, stream, line, message FROM errors""",
    "Failed calls": """
SELECT name, result, count(*) AS calls, line, message
FROM api_calls WHERE result != 0 AND message IS NOT NULL GROUP BY name, result, stack_id""",
    "Busy time by stream": """
SELECT device, stream, count(*) AS tasks, sum(CASE kind WHEN 'wait' THEN 0 ELSE dur_ns END) AS busy_ns,
       sum(CASE kind WHEN 'wait' THEN dur_ns ELSE 0 END) AS blocked_ns
FROM tasks GROUP BY device, stream""",
    "Contention": """
SELECT id AS task_id, name, resource, contention_ns, waited_for_task_id
FROM tasks WHERE contention_ns > 0 ORDER BY contention_ns DESC""",
    "Busiest pipe by kernel": """
SELECT task_id, name, metric, max(value) AS ratio
FROM pmc_samples JOIN tasks ON tasks.id = task_id WHERE metric LIKE '%ratio' GROUP BY task_id""",
    "Host time by call": """
SELECT name, sum(repeats) AS calls, sum(end_ns - start_ns) AS total_ns
FROM api_calls GROUP BY name ORDER BY total_ns DESC""",
    "Copy bandwidth": """
SELECT task_id, tasks.name, size_bytes, round(1.0 * size_bytes / dur_ns, 2) AS gb_per_s
FROM tasks JOIN operands ON task_id = id AND operands.name = 'out0' WHERE kind = 'copy'""",
    "Never freed": """
SELECT pool, count(*) AS buffers, sum(size_bytes) AS size_bytes, line, file
FROM allocations WHERE free_ns IS NULL GROUP BY pool, file, line ORDER BY size_bytes DESC""",
    "Unfinished tasks": """
SELECT id AS task_id, name, stream, status, line FROM tasks WHERE status IN ('pending', 'dropped')""",
}
RECIPES = {title: sql.strip() for title, sql in _WRITTEN.items()}
"""The SQL of each query, by its title."""
