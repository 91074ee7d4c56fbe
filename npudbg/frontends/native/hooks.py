"""What the toolkit's library tells the runtime by itself: of its start and end, and of the program's threads."""

from npudbg.frontends.acl.top import log
from npudbg.frontends.native import accesses, program, threads
from npudbg.frontends.native.declarations import Header
from npudbg.runtime.host.entries import Entry, Style

HOOKS = table = Header("hooks.h", includes="<stdbool.h> <stddef.h> <stdint.h>", is_private=True)
table.call(
    "void hook_connected(bool is_native, void *switches, void *run_function, void *set_in_runtime)", program.connected
)
table.call("void hook_exits()", program.exits)
table.call("void hook_logs(int level, const char *text)", Entry("aclAppLog", log, "local", Style.VALUE))
table.call("void hook_crashed(void *address)", accesses.crashed)
table.call("void hook_transfers(const void *buffer, size_t size, bool is_filled)", accesses.transfers)
table.call("void hook_hears()", accesses.hears)

table.call("uint64_t hook_thread_starts()", threads.starts)
table.call("void hook_thread_started(uint64_t token, uint64_t thread)", threads.started)
table.call("void hook_thread_begins(uint64_t token)", threads.begins)
table.call("void hook_thread_ends()", threads.ends)
table.call("void hook_joins(uint64_t thread)", threads.joins)
table.call("void hook_yields()", threads.yields)
table.call("bool hook_sleeps(double seconds)", threads.sleeps)

table.call("void hook_acquired(const void *address)", threads.acquired)
table.call("void hook_releases(const void *address)", threads.releases)
table.call("void hook_queues(const void *address)", threads.queues)
table.call("bool hook_parks(const void *address, const char *noun, double seconds, int holder)", threads.parks)
table.call("void hook_wakes(const void *address, int count)", threads.wakes)
table.call("bool hook_arrives(const void *address, uint32_t count)", threads.arrives)
