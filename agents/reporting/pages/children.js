function childrenOf(task) {
  const children = task.names.map(() => []);
  task.parents.forEach((parent, node) => node && children[parent].push(node));
  return children;
}
