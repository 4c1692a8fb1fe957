//! The prefix cache: for each adapter, a radix tree from token sequences to their KV cache slots.
//!
//! A running request locks the path to its prefix. Unlocked leaves are evicted in LRU order, a page at a time, so a
//! preempted request recomputes only as much as was needed elsewhere.

use std::collections::{BTreeMap, BTreeSet};

use common::common_prefix_length;
use slotmap::SlotMap;

use super::page_allocator::{PAGE_SIZE, PageAllocator};
use crate::adapter_id::AdapterId;

slotmap::new_key_type! {
    pub struct NodeId;
}

#[derive(Default)]
struct RadixNode {
    /// `None` for a root, which has no tokens.
    parent: Option<NodeId>,
    /// By their first token.
    children: BTreeMap<u32, NodeId>,
    tokens: Vec<u32>,
    /// One for each token. The node holds a reference to each of their pages, which is pinned while it is locked.
    slots: Vec<u32>,
    /// The number of running requests whose prefix includes this node.
    lock_count: usize,
    last_access: u64,
}

impl RadixNode {
    fn is_evictable(&self) -> bool {
        self.parent.is_some() && self.children.is_empty() && self.lock_count == 0
    }
}

#[derive(Default)]
pub struct RadixCache {
    nodes: SlotMap<NodeId, RadixNode>,
    roots: BTreeMap<AdapterId, NodeId>,
    /// Ordered by last access.
    evictable_leaves: BTreeSet<(u64, NodeId)>,
    clock: u64,
}

impl RadixCache {
    /// Returns the length of the longest cached prefix of `tokens`.
    pub fn get_match_length(&self, adapter: AdapterId, tokens: &[u32]) -> usize {
        self.roots.get(&adapter).map_or(0, |&root| self.find_prefix(root, tokens).length)
    }

    /// Returns the node at which the longest cached prefix of `tokens` ends, and the length of that prefix.
    pub fn match_prefix(&mut self, adapter: AdapterId, tokens: &[u32], pages: &mut PageAllocator) -> (NodeId, usize) {
        let root = *self.roots.entry(adapter).or_insert_with(|| self.nodes.insert(RadixNode::default()));
        let PrefixMatch { node, length, length_in_node } = self.find_prefix(root, tokens);
        let ends_inside_node = length_in_node < self.nodes[node].tokens.len();
        (if ends_inside_node { self.split_node(node, length_in_node, pages) } else { node }, length)
    }

    /// Caches `tokens`, and returns the node at which they end. The part that is already cached keeps its slots.
    pub fn insert_sequence(
        &mut self,
        adapter: AdapterId,
        tokens: &[u32],
        slots: &[u32],
        pages: &mut PageAllocator,
    ) -> NodeId {
        let (parent, length) = self.match_prefix(adapter, tokens, pages);
        if length == tokens.len() {
            return parent;
        }
        let slots = slots[length..tokens.len()].to_vec();
        pages.retain_pages(&slots);
        let node = RadixNode { parent: Some(parent), tokens: tokens[length..].to_vec(), slots, ..RadixNode::default() };
        let child = self.nodes.insert(node);
        self.clock += 1;
        let now = self.clock;
        self.update_node(child, |node| node.last_access = now);
        self.update_node(parent, |node| node.children.insert(tokens[length], child));
        child
    }

    /// Returns the slots of the prefix that ends at `node`.
    pub fn get_prefix_slots(&self, node: NodeId) -> Vec<u32> {
        self.list_path(node).into_iter().rev().flat_map(|id| &self.nodes[id].slots).copied().collect()
    }

    /// Protects the prefix that ends at `node` from eviction.
    pub fn lock_prefix(&mut self, node: NodeId, pages: &mut PageAllocator) {
        for id in self.list_path(node) {
            self.update_node(id, |node| {
                if node.lock_count == 0 {
                    pages.pin_pages(&node.slots);
                }
                node.lock_count += 1;
            });
        }
    }

    pub fn unlock_prefix(&mut self, node: NodeId, pages: &mut PageAllocator) {
        self.clock += 1;
        let now = self.clock;
        for id in self.list_path(node) {
            self.update_node(id, |node| {
                node.last_access = now;
                node.lock_count -= 1;
                if node.lock_count == 0 {
                    pages.unpin_pages(&node.slots);
                }
            });
        }
    }

    /// Drops the last page of the least recently used leaf. Returns false if every node is locked.
    pub fn evict_page(&mut self, pages: &mut PageAllocator) -> bool {
        let Some(&(_, id)) = self.evictable_leaves.first() else { return false };
        let node = &mut self.nodes[id];
        let last_page = node.slots[node.slots.len() - 1] / PAGE_SIZE as u32;
        match node.slots.iter().rposition(|slot| slot / PAGE_SIZE as u32 != last_page) {
            Some(last_kept) => {
                pages.release_pages(&node.slots.split_off(last_kept + 1));
                node.tokens.truncate(last_kept + 1);
            }
            None => {
                let node = self.remove_node(id, pages);
                self.update_node(node.parent.expect("roots are not evictable"), |parent| {
                    parent.children.remove(&node.tokens[0])
                });
            }
        }
        true
    }

    /// Drops everything that was cached for `adapter`. None of its requests may be running.
    pub fn remove_adapter(&mut self, adapter: AdapterId, pages: &mut PageAllocator) {
        let mut pending_nodes = Vec::from_iter(self.roots.remove(&adapter));
        while let Some(id) = pending_nodes.pop() {
            pending_nodes.extend(self.remove_node(id, pages).children.into_values());
        }
    }

    fn find_prefix(&self, root: NodeId, tokens: &[u32]) -> PrefixMatch {
        let mut prefix = PrefixMatch { node: root, length: 0, length_in_node: 0 };
        while prefix.length_in_node == self.nodes[prefix.node].tokens.len()
            && let Some(token) = tokens.get(prefix.length)
            && let Some(&child) = self.nodes[prefix.node].children.get(token)
        {
            let length_in_node = common_prefix_length(&self.nodes[child].tokens, &tokens[prefix.length..]);
            prefix = PrefixMatch { node: child, length: prefix.length + length_in_node, length_in_node };
        }
        prefix
    }

    /// Moves the first `length` tokens of `id` into a new parent, which it returns. Locks on `id` stay valid.
    fn split_node(&mut self, id: NodeId, length: usize, pages: &mut PageAllocator) -> NodeId {
        let node = &mut self.nodes[id];
        if node.slots[length - 1] / PAGE_SIZE as u32 == node.slots[length] / PAGE_SIZE as u32 {
            // Both halves now reference the page that contains the split.
            pages.retain_pages(&node.slots[length..=length]);
            if node.lock_count > 0 {
                pages.pin_pages(&node.slots[length..=length]);
            }
        }
        let grandparent = node.parent.expect("a root has no tokens to split");
        let first_token = node.tokens[0];
        let parent = RadixNode {
            children: BTreeMap::from([(node.tokens[length], id)]),
            tokens: node.tokens.drain(..length).collect(),
            slots: node.slots.drain(..length).collect(),
            ..*node
        };
        let parent = self.nodes.insert(parent);
        self.nodes[id].parent = Some(parent);
        self.nodes[grandparent].children.insert(first_token, parent);
        parent
    }

    fn remove_node(&mut self, id: NodeId, pages: &mut PageAllocator) -> RadixNode {
        let node = self.nodes.remove(id).expect("the node exists");
        assert_eq!(node.lock_count, 0, "no running request uses a removed node");
        self.evictable_leaves.remove(&(node.last_access, id));
        pages.release_pages(&node.slots);
        node
    }

    /// Applies `update` to a node, and keeps `evictable_leaves` consistent with the result.
    fn update_node<T>(&mut self, id: NodeId, update: impl FnOnce(&mut RadixNode) -> T) {
        let node = &mut self.nodes[id];
        self.evictable_leaves.remove(&(node.last_access, id));
        update(node);
        if node.is_evictable() {
            self.evictable_leaves.insert((node.last_access, id));
        }
    }

    /// Returns `node` and its ancestors, ending with the root.
    fn list_path(&self, node: NodeId) -> Vec<NodeId> {
        std::iter::successors(Some(node), |&id| self.nodes[id].parent).collect()
    }
}

struct PrefixMatch {
    /// The last node that the prefix enters.
    node: NodeId,
    length: usize,
    length_in_node: usize,
}

#[cfg(test)]
impl RadixCache {
    /// Returns the slots of each node, with whether the node is locked.
    pub fn list_page_owners(&self) -> impl Iterator<Item = (&[u32], bool)> {
        self.nodes.values().map(|node| (&node.slots[..], node.lock_count > 0))
    }

    /// Checks the tree's links, its LRU set, and its lock counts against the nodes that running requests have locked.
    pub fn check_integrity(&self, locked_nodes: impl Iterator<Item = NodeId>) {
        let mut lock_counts = BTreeMap::<_, usize>::new();
        locked_nodes.flat_map(|node| self.list_path(node)).for_each(|id| *lock_counts.entry(id).or_default() += 1);
        for (id, node) in &self.nodes {
            assert_eq!(node.lock_count, lock_counts.get(&id).copied().unwrap_or(0));
            assert_eq!(node.tokens.len(), node.slots.len());
            assert_eq!(node.is_evictable(), self.evictable_leaves.contains(&(node.last_access, id)));
            assert!(node.children.values().all(|&child| self.nodes[child].parent == Some(id)));
            match node.parent {
                Some(parent) => assert_eq!(self.nodes[parent].children[&node.tokens[0]], id),
                None => assert!(self.roots.values().any(|&root| root == id)),
            }
        }
        assert_eq!(self.evictable_leaves.len(), self.nodes.values().filter(|node| node.is_evictable()).count());
    }
}
