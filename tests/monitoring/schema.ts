// Grafana's own types, as they apply to JSON. test_schema.py adds the dashboard at the end.
import type * as grafana from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as graph from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON has an enum's values, not its members.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

type Panel<Type, Options, Custom> = Omit<grafana.Panel<Options, Custom>, "type" | "options"> & {
  type: Type;
  options: Options;
};

// A Prometheus annotation keeps its query beside the common fields.
type Annotation = grafana.AnnotationQuery & { expr: string; step: string; titleFormat: string };

type Dashboard = Json<
  Omit<grafana.Dashboard, "panels" | "annotations"> & {
    annotations: { list: Annotation[] };
    panels: Array<
      | grafana.RowPanel
      | Panel<"stat", stat.Options, {}>
      | Panel<"table", table.Options, Partial<table.FieldConfig>>
      | Panel<"timeseries", graph.Options, graph.FieldConfig>
    >;
  }
>;
