// npudbg's simulated stand-in for Ascend C. docs/ascend-c.md lists its calls.
#pragma once

#include "ascendc/copies.h"
#include "ascendc/cube.h"
#include "ascendc/printing.h"
#include "ascendc/queues.h"
#include "ascendc/reductions.h"
#include "ascendc/selection.h"
#include "ascendc/system.h"
#include "ascendc/vector.h"
