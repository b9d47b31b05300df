// Starting the results page.

for (const [name, { suite }] of Object.entries(data.cases)) {
  if (suite) byId(`case:${name}`).querySelector(".sentences").after(drawSuite(name, suite));
}
if (data.hardware) keepInLink(byId("hardware"), showAnswer);
keepInLink(byId("filters"), applyFilters);
watchDialog(byId("cell"));
addEventListener("keydown", moveInGrid);
