//! The naming conventions of expert weights in Hugging Face checkpoints, independent of the model family.

/// A weight tensor of one expert, or of all experts of a layer.
pub struct ExpertWeight<'a> {
    /// The module that inference servers build in one format: the routed or the shared experts of a layer.
    pub container: &'a str,
    /// Whether the container has the shared experts.
    pub is_shared: bool,
    /// The role of the tensor within its expert.
    pub kind: ExpertWeightKind,
}

/// The role of an [`ExpertWeight`], which determines the tensors that share its NVFP4 global scale.
pub enum ExpertWeightKind {
    /// A gate projection, which shares its global scale with an up projection.
    Gate {
        /// The name of the up projection's tensor.
        up_name: String,
    },
    /// An up projection, which shares its global scale with the gate projection if the expert has one.
    Up {
        /// The name of the gate projection's tensor.
        gate_name: String,
    },
    /// A matrix, or a stack of matrices, with one global scale per matrix.
    Unpaired,
    /// One of the two tensors that contain all experts of a layer.
    Fused {
        /// The name of the tensor with the gate rows followed by the up rows of each expert.
        gate_up_name: String,
        /// The name of the tensor with the down projections.
        down_name: String,
    },
}

/// A decoder layer, or a layer of a draft model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerName<'a> {
    /// The module name, such as `model.layers.3`.
    pub name: &'a str,
    /// The index in the decoder. A draft model for speculative decoding restarts the numbering, so it has none.
    pub index: Option<usize>,
}

/// The names in a module that has all experts of a layer in two tensors.
struct FusedLayout {
    container: &'static str,
    gate_up: &'static str,
    down: &'static str,
}

/// The layout that transformers uses in memory.
const TRANSFORMERS_LAYOUT: FusedLayout =
    FusedLayout { container: "experts", gate_up: "gate_up_proj", down: "down_proj" };
/// The layout of Granite checkpoints.
const GRANITE_LAYOUT: FusedLayout =
    FusedLayout { container: "block_sparse_moe", gate_up: "input_linear.weight", down: "output_linear.weight" };

impl FusedLayout {
    fn get_tensor_name(&self, container: &str, is_down: bool) -> String {
        format!("{container}.{}", if is_down { self.down } else { self.gate_up })
    }
}

/// Returns the names that one tensor with all gate and up, or all down, projections of the MoE block `parent` may have.
pub fn list_fused_tensor_names(parent: &str, is_down: bool) -> [String; 2] {
    [
        TRANSFORMERS_LAYOUT.get_tensor_name(&format!("{parent}.experts"), is_down),
        GRANITE_LAYOUT.get_tensor_name(parent, is_down),
    ]
}

/// Returns the name of the fused tensor if transformers cannot read the experts of `parent` from separate tensors.
pub fn get_required_fused_name(parent: &str, is_down: bool) -> Option<String> {
    (get_last_component(parent) == GRANITE_LAYOUT.container).then(|| GRANITE_LAYOUT.get_tensor_name(parent, is_down))
}

/// Classifies the tensor `name`. Returns `None` if it is not a weight of an expert.
pub fn parse_expert_weight(name: &str) -> Option<ExpertWeight<'_>> {
    for layout in [TRANSFORMERS_LAYOUT, GRANITE_LAYOUT] {
        let is_container = |path: &&str| {
            get_last_component(path) == layout.container
                && [layout.gate_up, layout.down].contains(&&name[path.len() + 1..])
        };
        if let Some(container) = iter_ancestors(name).find(is_container) {
            let kind = ExpertWeightKind::Fused {
                gate_up_name: layout.get_tensor_name(container, false),
                down_name: layout.get_tensor_name(container, true),
            };
            return Some(ExpertWeight { container, is_shared: false, kind });
        }
    }
    let module = name.strip_suffix(".weight")?;
    let (parent, projection) = module.rsplit_once('.')?;
    let get_sibling_name = |projection: &str| format!("{parent}.{projection}.weight");
    let kind = match projection {
        "gate_proj" => ExpertWeightKind::Gate { up_name: get_sibling_name("up_proj") },
        "w1" => ExpertWeightKind::Gate { up_name: get_sibling_name("w3") },
        "up_proj" => ExpertWeightKind::Up { gate_name: get_sibling_name("gate_proj") },
        "w3" => ExpertWeightKind::Up { gate_name: get_sibling_name("w1") },
        "down_proj" | "w2" | "gate_up_proj" => ExpertWeightKind::Unpaired,
        _ => return None,
    };
    let container = iter_ancestors(module)
        .find(|path| matches!(get_last_component(path), "experts" | "shared_experts" | "shared_expert"))?;
    Some(ExpertWeight { container, is_shared: get_last_component(container) != "experts", kind })
}

/// Returns the layer that contains `module`, or `module` itself if no ancestor has an index.
pub fn parse_layer_name(module: &str) -> LayerName<'_> {
    let parse_ancestor = |name| {
        let index: usize = get_last_component(name).parse().ok()?;
        Some(LayerName { name, index: (!name.contains("mtp")).then_some(index) })
    };
    iter_ancestors(module).find_map(parse_ancestor).unwrap_or(LayerName { name: module, index: None })
}

/// Iterates over the proper prefixes of a dotted name: `a` and `a.b` for `a.b.c`.
pub fn iter_ancestors(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot_index, _)| &name[..dot_index])
}

/// Returns the name of the module to which the tensor `name` belongs.
pub fn get_module_name(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}

fn get_last_component(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, last)| last)
}
