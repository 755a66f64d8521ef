#include "harness/scenario/probing.h"

#include "base/file.h"

#include <string.h>
#include <strings.h>

/* A folder has to look like one, or a mistyped word would make it. */
static dc_status read_probe(dc_scenario *s, dc_probing *probing, const dc_node *node, dc_error *err)
{
    const char *word = "";
    bool is_on = false;
    DC_TRY(dc_node_string(&word, node, "server.probe", err));
    if ((strchr(word, '/') || dc_streq(word, ".")) && !strstr(word, "${"))
        s->probe_folder = dc_path_resolve(s->folder, word);
    else if (!strcasecmp(word, "eager"))
        *probing = DC_PROBED_EAGERLY;
    else if (strcasecmp(word, "auto") != 0 && dc_node_bool(&is_on, node, "", err) != DC_OK)
        return dc_node_fail(err, node,
                            "server.probe must be true, auto, eager, or a folder such as ./shared");
    if (is_on || s->probe_folder) *probing = DC_PROBED;
    s->has_probe = *probing || !strcasecmp(word, "auto");
    return DC_OK;
}

dc_status dc_probing_read(dc_scenario *s, dc_settings *base, const dc_node *server, dc_error *err)
{
    const dc_node *probe = dc_node_get(server, "probe"), *pin = dc_node_get(server, "pin");
    if (!server) return DC_OK;
    DC_TRY(read_probe(s, &base->probing, probe, err));
    DC_TRY(dc_pins_read(&base->torch.pin, pin, err));
    DC_TRY(dc_node_bool(&base->torch.widen, dc_node_get(server, "widen"), "server.widen", err));
    if (s->has_probe && !s->probe_folder && !dc_node_get(server, "start"))
        return dc_node_fail(err, probe,
                            "without server.start, server.probe must name a folder that the server "
                            "can reach too");
    if (!base->torch.pin.n && !base->torch.widen) return DC_OK;
    base->probing = DC_PROBED_EAGERLY;
    return s->has_probe
               ? DC_OK
               : dc_node_fail(err, server, "server.pin and server.widen need server.probe");
}

void dc_probing_write(json_t *server, const dc_scenario *s, const dc_settings *run)
{
    if (s->probe_folder) {
        char *absolute = dc_path_absolute(s->probe_folder);
        json_object_set_new(server, "probe", dc_json_from_string(absolute));
        free(absolute);
    } else if (run->probing) {
        json_object_set_new(server, "probe",
                            run->probing == DC_PROBED ? json_true() : json_string("eager"));
    }
    json_object_set_new(server, "pin", dc_pins_to_json(&run->torch.pin));
    if (run->torch.widen) json_object_set_new(server, "widen", json_true());
}
