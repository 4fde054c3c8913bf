// Compiled once for each instruction set, into the namespace that FERRULE_ISA names. The kernels
// use nothing from the standard library, so no code is shared between those builds.
#include "attention.h"
#include "dots.h"
#include "logits.h"
#include "matmul.h"
#include "recurrent.h"
#include "rows.h"

namespace ferrule::FERRULE_ISA {

extern const Kernels kernels = {
    embed,         normalize,   scale_and_add, soft_cap,         prepare, multiply,
    gate,          add_dots,    rotate,        rotate_and_store, attend,  conclude,
    convolve,      scan,        add,           penalize,         temper,  maximum,
    find_at_least, count_above, mass_at_least, draw_at_least,
};

}  // namespace ferrule::FERRULE_ISA
