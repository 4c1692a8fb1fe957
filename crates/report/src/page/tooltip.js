// Displays a tooltip with the values under the pointer, and hides unchecked runs. The page also works without scripts.
const legendLabels = document.querySelectorAll(".legend label");
const tooltip = document.getElementById("tooltip");

legendLabels.forEach((label, runIndex) => {
  label.onchange = ({ target }) => {
    for (const element of document.querySelectorAll(`[data-run-index="${runIndex}"]`)) {
      element.classList.toggle("hidden-run", !target.checked);
    }
  };
});

function findNearestPointIndex(points, x) {
  const distances = points.map((point) => Math.abs(point.x - x));
  return distances.indexOf(Math.min(...distances));
}

function createElementWithContent(tagName, ...content) {
  const element = document.createElement(tagName);
  element.append(...content);
  return element;
}

// Moves the hover marker of `series` to the point nearest to `x`, and returns the tooltip cells for that point.
function highlightNearestPoint(series, x) {
  const points = Array.from(series.querySelector("polyline").points);
  const pointIndex = findNearestPointIndex(points, x);
  series.querySelector(".hover-marker").setAttribute("d", `M${points[pointIndex].x},${points[pointIndex].y}h0`);
  const [steps, value] = series.dataset.tooltipValues.split(" ")[pointIndex].split(",");
  const label = legendLabels[series.dataset.runIndex];
  return [
    createElementWithContent("span", label.querySelector("svg").cloneNode(true), label.textContent),
    createElementWithContent("b", value),
    createElementWithContent("i", steps.includes("–") ? `mean of steps ${steps}` : `step ${steps}`),
  ];
}

for (const plot of document.querySelectorAll(".plot")) {
  plot.onpointermove = ({ clientX, clientY }) => {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(plot.getScreenCTM().inverse());
    const visibleSeries = [...plot.querySelectorAll("g:not(.hidden-run)")];
    tooltip.replaceChildren(...visibleSeries.flatMap((series) => highlightNearestPoint(series, x)));
    tooltip.hidden = !tooltip.hasChildNodes();
    const { clientWidth, clientHeight } = document.documentElement;
    tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, clientWidth - tooltip.offsetWidth - 4))}px`;
    tooltip.style.top = `${Math.max(0, Math.min(clientY + 14, clientHeight - tooltip.offsetHeight - 4))}px`;
  };
  plot.onpointerleave = () => {
    tooltip.hidden = true;
    for (const marker of plot.querySelectorAll(".hover-marker")) marker.removeAttribute("d");
  };
}
