// Sources include this in the vendor's CPU mode. Here `<<<>>>` needs nothing more.
#pragma once

#include "tikicpulib.h"
