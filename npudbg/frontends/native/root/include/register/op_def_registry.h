#pragma once
#error "npudbg does not simulate operator projects. Launch the kernel directly, with <<<>>>."
