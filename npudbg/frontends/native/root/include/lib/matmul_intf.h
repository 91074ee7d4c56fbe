#pragma once
#error "npudbg does not simulate the Matmul class. Write the product with LoadData, Mmad and Fixpipe."
